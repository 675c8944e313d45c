"""The backend for git hosts."""

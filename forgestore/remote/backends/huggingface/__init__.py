"""The backend for the Hugging Face Hub."""

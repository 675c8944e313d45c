"""Render a pool as one self-contained HTML page."""

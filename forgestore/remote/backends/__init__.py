"""The backend implementations for directories, S3, the Hugging Face Hub and git hosts."""

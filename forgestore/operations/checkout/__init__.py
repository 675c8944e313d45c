"""Write tasks to a directory atomically: complete and verified, or not at all."""

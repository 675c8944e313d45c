"""Find the tasks that overlap between two selections."""

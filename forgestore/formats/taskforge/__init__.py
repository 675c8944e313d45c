"""Import and export swe-task-forge's three repositories, and import its offline pack."""

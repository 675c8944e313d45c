"""Export a selection of tasks as a Harbor dataset."""

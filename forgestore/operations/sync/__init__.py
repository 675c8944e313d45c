"""Transfer history and content between a store and its remotes."""

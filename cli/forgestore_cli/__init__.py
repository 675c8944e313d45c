"""The `forgestore` command, which parses arguments, calls the API and prints the result."""

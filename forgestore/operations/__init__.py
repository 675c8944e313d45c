"""One module or subpackage for each command or command group."""

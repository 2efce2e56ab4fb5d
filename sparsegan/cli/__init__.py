"""The command line. Each module parses arguments, calls `api/` and prints the result."""

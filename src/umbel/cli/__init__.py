"""The `umbel` command: parses a command line and prints results."""

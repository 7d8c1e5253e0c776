"""The `dsio` command: argument parsing and printing."""

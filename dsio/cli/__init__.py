"""Implements the `dsio` command: it parses arguments, calls the API and prints the results."""

"""Reads published dataset layouts. Each imports only `dsio.plugins`, and has a line in `dsio/sources/registry.py`."""

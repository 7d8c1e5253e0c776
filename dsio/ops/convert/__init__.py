"""Converts a source: decides what to write, runs the units, and commits the result."""

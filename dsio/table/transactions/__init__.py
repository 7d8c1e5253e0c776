"""Builds and commits the next version of a dataset."""

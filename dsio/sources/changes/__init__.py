"""Compares a source's inputs with those that a dataset has on record."""

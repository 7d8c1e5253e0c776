"""Reads selected rows and columns from stored or in-memory shards."""

"""Reads the records that earlier releases stored, and presents them as current records."""

"""Reads CSV, JSON, Parquet and Arrow tables in chunks, and provides tables as a source."""

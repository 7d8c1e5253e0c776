"""Defines the column types, merges them, and stores them as JSON and as Arrow schemas."""

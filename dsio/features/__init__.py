"""Defines the column types, merges them, and converts between Python values and Arrow columns."""

"""Converts between Python values and typed Arrow columns, and hashes them."""

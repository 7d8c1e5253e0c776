"""Reads everything that can be converted. A source splits its input into units, and each unit yields batches."""

"""Parses JSON, text and small binary files into typed columns."""

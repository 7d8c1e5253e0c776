"""Reads Python data and stored datasets."""

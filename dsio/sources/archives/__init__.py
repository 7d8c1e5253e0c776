"""Decompresses files, and reads zips in object stores."""

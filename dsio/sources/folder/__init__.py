"""Folders of media, with or without metadata."""

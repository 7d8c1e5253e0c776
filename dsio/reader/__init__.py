"""Lazy access to stored rows."""

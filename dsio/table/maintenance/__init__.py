"""Manages a dataset's versions and files: tagging, verifying, cleaning up after commits, and erasing."""

"""Detects changes in what user code depends on besides its own source: imported modules and global variables."""

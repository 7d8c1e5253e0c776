"""Implements the public functions and classes, which `public.py` lists."""

"""Implements the commands: each one runs stages of tasks, and most commit the results as a new version."""

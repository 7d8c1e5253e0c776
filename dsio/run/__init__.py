"""Runs: stages of tasks on an engine, with checkpoints, that end in one transaction on a table."""

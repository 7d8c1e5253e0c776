"""Runs stages of tasks on an engine, with checkpoints, progress and a report, independently of any command."""

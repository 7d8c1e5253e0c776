"""Runs commands as stages of tasks on an engine, with checkpoints, and commits their results as one version."""

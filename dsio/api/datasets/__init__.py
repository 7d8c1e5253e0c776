"""Defines `Dataset`, `IterableDataset`, `Windows` and `Mix`, and saves them and other Python data."""

"""Defines the classes through which users read rows: `Dataset`, `IterableDataset`, `Windows` and `Mix`."""

"""Reads, changes and cleans up a stored dataset, which consists of versions, manifests and fragments."""

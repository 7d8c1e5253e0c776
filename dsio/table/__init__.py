"""A stored dataset: versions, manifests and fragments, and how they are read, changed and cleaned up."""

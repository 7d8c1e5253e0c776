"""The stages that need all rows at once: finding duplicates, shuffling, and evening out the shards."""

"""Contains the stages that need all rows at once: deduplicating, shuffling, and rebalancing the shards."""

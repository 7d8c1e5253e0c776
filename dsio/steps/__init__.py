"""Contains the steps that transform batches on their way from a source to a shard, one step per file."""

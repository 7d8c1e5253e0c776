"""What happens to batches between a source and a shard. Each step has a file."""

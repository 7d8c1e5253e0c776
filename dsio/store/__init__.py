"""A dataset on storage: shards, receipts, commits, and the files that Hugging Face reads."""

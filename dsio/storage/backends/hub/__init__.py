"""Reads the repositories of the Hugging Face Hub, each at one commit, and its buckets."""

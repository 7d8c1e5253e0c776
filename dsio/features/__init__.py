"""Column types: what they are, how they merge, and how values go in and come out."""

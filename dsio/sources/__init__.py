"""Everything that can be converted. Each source gives units, and each unit gives batches."""

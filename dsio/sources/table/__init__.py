"""Tables: reading each format in chunks, and tables as a source of their own."""

"""Lists a source's files, and classifies them by name and size."""

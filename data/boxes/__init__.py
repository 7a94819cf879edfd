"""Detection data: a reader for each format."""

"""From data as users hold it to blocks of batches."""

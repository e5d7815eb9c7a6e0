"""From data as users hold it to stacks of batches on the device. Start at `sources.py`."""

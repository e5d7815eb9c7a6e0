"""What a run minimizes and measures."""

"""What `optimize=True` does to a graph. No rewrite changes a result, a name or a leaf."""

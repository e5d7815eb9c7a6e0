"""Models as data: nodes, layers, names and surgery."""

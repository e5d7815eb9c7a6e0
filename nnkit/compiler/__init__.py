"""From a graph to jitted functions."""

"""Models as programs that run without nnkit."""

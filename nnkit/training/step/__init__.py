"""The supervised step, its state, and what the loop is told of them."""

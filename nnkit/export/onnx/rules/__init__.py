"""The rule for each JAX operation, by the name of its primitive."""

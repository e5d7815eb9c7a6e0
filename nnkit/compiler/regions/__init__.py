"""Parts of a plan that run under one JAX transformation, a file for each."""

"""Benchmarks. Run each as a module from the checkout, on an otherwise idle machine."""

"""The tuned variants of the pure functions, each with the reason for it. See `variants.py`."""

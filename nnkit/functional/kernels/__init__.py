"""The tuned forms of the pure functions, each with the reason for it."""

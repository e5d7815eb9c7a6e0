"""How a stored matrix is used. A layer asks its weight, and each form answers in its own way."""

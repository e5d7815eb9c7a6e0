"""Tasks: text, images or audio in, and answers out."""

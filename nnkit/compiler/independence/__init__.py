"""Which layers treat the rows of a batch, or the positions of a sequence, alike and alone."""

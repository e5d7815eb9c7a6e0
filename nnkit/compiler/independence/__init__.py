"""Whether a model treats the rows of a batch, or the positions of a sequence, independently.

Only then may nnkit pad or split a batch. A layer declares it in its traits, or `proof` proves it
from the layer's jaxpr. `layers` asks that of one layer, and `rows` of a whole model.
"""

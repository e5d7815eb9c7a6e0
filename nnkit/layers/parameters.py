from nnkit.layers.linear import parameter as parameter  # MOVED

from nnkit.layers.activations import softmax as softmax  # MOVED

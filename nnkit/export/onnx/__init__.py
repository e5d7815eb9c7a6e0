"""A traced model as ONNX. Each JAX operation has a rule, so a new layer needs nothing.

`writer` traces the model and saves the file. `translator` walks the jaxpr, `rules/` turn each
equation into nodes, and `builder` adds those to the graph, which onnx-ir holds. The rules are ours:
jax2onnx requires Flax, Equinox and Orbax, imports JAX's private modules, and patches JAX's functions.
"""

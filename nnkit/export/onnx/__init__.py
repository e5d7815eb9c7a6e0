"""A traced model as ONNX. Each JAX operation has a rule, so a new layer needs nothing.

onnx-ir holds the graph, tidies it and writes it. The rules are ours: jax2onnx requires Flax,
Equinox and Orbax, imports JAX's private modules, and patches JAX's functions while it traces.

| file            | job                                                            |
| --------------- | -------------------------------------------------------------- |
| `builder`       | nodes, constants, and sizes that are worked out at run time    |
| `tensors`       | values whose transposes and broadcasts are put off             |
| `translator`    | walks a jaxpr, and names the layer of an operation with no rule |
| `rules/`        | the rules, most of them written in JAX                         |
| `interface`     | the names of inputs and outputs, and the checks of free sizes  |
| `tidying`       | stores weights as the nodes read them                          |
| `writer`        | all of that in turn, and the files                             |
"""

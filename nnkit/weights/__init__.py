"""The formats of a weight. Each file has a `WeightFormat`, and the `Weight` that it loads.

`graph/weights.py` has both interfaces. A new format needs a file here, and its entry in files, which
`storage/graphs.py` writes.
"""

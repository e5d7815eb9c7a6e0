"""Runs what `nk.export` writes, in either format."""

import jax
import numpy as np
import onnx
import onnxruntime

import nnkit as nk
from tests.support import close


class Onnx:
    """A checked file in ONNX Runtime."""

    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        self.graph = onnx.load(path, load_external_data=False).graph
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(path, options)
        self.shapes = {value.name: tuple(value.shape) for value in self.session.get_inputs()}
        self.outputs = [value.name for value in self.session.get_outputs()]
        self.operations = [node.op_type for node in self.graph.node]

    def __call__(self, x):
        x = x if isinstance(x, dict) else dict.fromkeys(self.shapes, x)
        return self.session.run(None, {name: np.asarray(array) for name, array in x.items()})


class StableHlo:
    def __init__(self, path):
        self.program = jax.export.deserialize(bytearray(path.read_bytes()))
        (given,), _ = jax.tree.unflatten(self.program.in_tree, self.program.in_avals)
        self.shapes = {
            name: tuple(size if isinstance(size, int) else str(size) for size in array.shape)
            for name, array in (given if isinstance(given, dict) else {"x": given}).items()
        }

    def __call__(self, x):
        return jax.tree.leaves(self.program.call(x))


FORMATS = {"onnx": Onnx, "jax": StableHlo}


def exported(folder, model, state, x=None, suffix="onnx", **options):
    path = folder / f"model.{suffix}"
    nk.export(path, model, state, x=x, **options)
    return FORMATS[suffix](path)


def agrees(run, model, state, *examples, tolerance=2e-5, nan=False):
    """An export gives what `predict` gives, in value, shape and dtype."""
    predict = nk.build(model)[1]
    for x in examples:
        results, expected = run(x), jax.tree.leaves(predict(state, x))
        close(results, expected, tolerance, nan)
        assert [y.dtype for y in results] == [y.dtype for y in expected]


def resized(x, shapes, more=1):
    """The example with `more` entries on each axis that an export leaves free."""

    def grown(name, array):
        for axis, size in enumerate(shapes[name]):
            if isinstance(size, str):
                array = np.take(array, range(1, array.shape[axis] + more + 1), axis, mode="wrap")
        return array

    if not isinstance(x, dict):
        return grown(next(iter(shapes)), x)
    return {name: grown(name, array) for name, array in x.items()}

"""Comparing a function with its PyTorch counterpart, in outputs and gradients."""

import inspect

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import close, normal

sizes = st.integers(1, 4)


def drawn(sample, sweep, **strategies):
    """As `given`, with `sample` examples in every run and `sweep` of them under `--everything`."""

    def decorate(test):
        def run(examples, **parameters):
            @settings(max_examples=examples)
            @given(**strategies)
            def check(**values):
                test(**parameters, **values)

            check()

        names = [name for name in inspect.signature(test).parameters if name not in strategies]
        run.__signature__ = inspect.Signature(
            [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                for name in ("examples", *names)
            ]
        )
        counts = [sample, pytest.param(sweep, marks=pytest.mark.sweep)]
        return pytest.mark.parametrize("examples", counts)(run)

    return decorate


def doubles(*shapes):
    return [normal(*shape, seed=i, dtype=np.float64) for i, shape in enumerate(shapes)]


def agree(ours, theirs, *args):
    """Both take `args`, trees of float64 arrays, and must match to 1e-9."""
    tensors = jax.tree.map(lambda a: torch.tensor(a, requires_grad=True), args)
    expected = jax.tree.leaves(theirs(*tensors))
    cotangents = [normal(*y.shape, seed=99, dtype=np.float64) for y in expected]
    torch.autograd.backward(expected, [torch.tensor(c) for c in cotangents])

    def both(*args):
        outputs, pull = jax.vjp(lambda *args: jax.tree.leaves(ours(*args)), *args)
        return outputs, pull(cotangents)

    with jax.enable_x64(True):
        outputs, gradients = jax.jit(both)(*args)
    close(outputs, [y.detach().numpy() for y in expected], 1e-9)
    wanted = jax.tree.map(lambda t: (0 * t.detach() if t.grad is None else t.grad).numpy(), tensors)
    close(gradients, wanted, 1e-9)


def packed(tensor):
    """With plain strides even on axes of size 1, where others make PyTorch's convolutions raise."""
    return tensor.clone(memory_format=torch.contiguous_format)


def channels_first(function):
    """A PyTorch function of `(batch, channels, *spatial)`, for channels-last arrays."""
    return lambda x, *rest: function(packed(x.movedim(-1, 1)), *rest).movedim(1, -1)

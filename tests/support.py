"""What many tests need."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)


def swept(cases, kept):
    """Cases for `parametrize`, of which all but those `kept` run only with --everything."""
    return [pytest.param(case, marks=[] if case in kept else pytest.mark.sweep) for case in cases]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def labels(count, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(count, size=shape, dtype=np.int32)


def _wide(leaf):
    return np.asarray(leaf).astype(np.float64)


def close(actual, expected, tolerance=1e-5, nan=False):
    """Equal in structure and shape, and in value to an absolute plus a relative tolerance.

    NaN equals nothing, unless `nan` lets it equal NaN.
    """
    if hasattr(actual, "shape") or np.isscalar(actual):
        expected = np.asarray(expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            _wide(got), _wide(wanted), tolerance, tolerance, equal_nan=nan, strict=True
        )


def same(actual, expected, nan=False):
    close(actual, expected, 0, nan)


def differ(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any(
        (np.abs(_wide(a) - _wide(b)) > 1e-8 + 1e-5 * np.abs(_wide(b))).any() for a, b in pairs
    )


@contextmanager
def refused(match, kind=ValueError):
    """Expects an nnkit error that is also the built-in `kind`."""
    with pytest.raises(nk.NNKitError, match=match) as caught:
        yield caught
    assert isinstance(caught.value, kind)


_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: (
        _compiled.append(details) if event.endswith("backend_compile_duration") else None
    )
)


def compilations():
    """How many programs XLA has compiled so far."""
    return len(_compiled)


@contextmanager
def no_compilation():
    before = compilations()
    yield
    assert _compiled[before:] == []


def random_like(tree, seed=0, dtype=None, scale=1.0):
    """Normal noise in place of each floating leaf."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return np.zeros(leaf.shape, leaf.dtype)
        return (scale * rng.normal(size=leaf.shape)).astype(dtype or leaf.dtype)

    return jax.tree.map(draw, tree)


def random_state(model, x=None, seed=0, dtype=None):
    """A state in which no leaf is zero or one, with positive buffers."""
    state = random_like(jax.eval_shape(lambda: nk.build(model)[0](0, x)), seed, dtype, scale=0.5)
    return state.replace(buffers=jax.tree.map(lambda a: np.abs(a) + 1, state.buffers))


def run(model, x=None, **options):
    """The output of a freshly initialized model."""
    init, predict = nk.build(model, **options)
    return predict(init(0, x), x)


def names(model):
    """The names of a model's layers, in graph order."""
    from nnkit.graph.graph import Graph

    return list(Graph(model).by_name)


def check_gradient(function, *args, tolerance=1e-6):
    """Reverse mode agrees with central differences along a random direction, in float64."""

    def scalar(*args):
        leaves = [y for y in jax.tree.leaves(function(*args)) if y.dtype == np.float64]
        return sum(jnp.sum(y * normal(*y.shape, seed=9, dtype=np.float64)) for y in leaves)

    both = jax.jit(jax.value_and_grad(scalar, argnums=tuple(range(len(args)))))
    gradient, direction, step = both(*args)[1], random_like(args, seed=7), 1e-6
    assert jax.tree.map(np.shape, gradient) == jax.tree.map(np.shape, args)
    ahead, behind = (
        both(*jax.tree.map(lambda a, d, s=s: a + s * d, args, direction))[0] for s in (step, -step)
    )
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    close(np.float64(slope), (ahead - behind) / (2 * step), tolerance)


def python(*arguments, **options):
    """Run Python in another process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout

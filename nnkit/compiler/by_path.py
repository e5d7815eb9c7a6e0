"""A value for each parameter, chosen by its path."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from optax import MaskedNode

from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.graph.naming import matches

_name = partial(jax.tree_util.keystr, simple=True, separator="/")


def _chosen(rules: tuple[tuple[str, object], ...], params: object) -> Any:
    leaves, structure = jax.tree.flatten_with_path(params)
    paths = [_name(path) for path, _ in leaves]
    if paths == [""]:
        raise BadTypeError(
            "by_path's function takes params, and got one array. optax.inject_hyperparams takes "
            'any function for a schedule: give it static_args="mask".'
        )
    values = dict(rules)

    def winner(path: str) -> str | None:
        return next((glob for glob in values if matches(glob, path)), None)

    # Within `optax.partition` or `masked`, a glob may be meant for a parameter that is hidden.
    every = jax.tree.leaves_with_path(params, is_leaf=lambda node: type(node) is MaskedNode)
    winners = {name: winner(name) for name in (_name(path) for path, _ in every)}
    if unmatched := [path for path in paths if winners[path] is None]:
        raise BadValueError(
            f'No glob of by_path matches {listing(unmatched)}. End with "*" for all the rest.'
        )
    deciding = {"*", *winners.values()}
    if paths and (idle := [glob for glob in values if glob not in deciding]):
        raise BadValueError(
            f"In by_path, {listing(idle)} decides for no parameter. A glob must match a whole path, "
            f"and the first match wins. Mend it or leave it out; the paths are {listing(paths)}."
        )
    return jax.tree.unflatten(structure, [values[winners[path] or ""] for path in paths])


def by_path(values: Mapping[str, object]) -> Callable[[Any], Any]:
    """A function from params to a tree of values, for optax's `mask=` and `partition`.

    Each `layer/leaf` path gets the value of the first glob that matches it; `*` crosses slashes.
    A path that none matches raises, and so does a glob that decides for no path.

    >>> decayed = nk.by_path({"*/bias": False, "*": True})
    >>> init, _ = nk.build(nk.input("x", (None, 2)) >> nk.dense(1))
    >>> decayed(init(0).params)
    {'dense_0': {'bias': False, 'kernel': True}}
    >>> optimizer = optax.adamw(1e-3, weight_decay=0.05, mask=decayed)
    """
    if not isinstance(values, Mapping) or not all(isinstance(glob, str) for glob in values):
        raise BadTypeError(f"by_path takes a dict from globs to values, got {values!r}.")
    return partial(_chosen, tuple(values.items()))

"""The one way to put a tuned form in place of a function's readable definition.

A definition and its forms all take `(options, *arrays)`, where `options` is static. They agree,
beyond rounding, in values and in derivatives; `tests/functional/test_kernels.py` needs a row for each form.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import jax

from nnkit.functional.kernels.standard import Standard, is_portable, marked

R = TypeVar("R")


@dataclass(frozen=True)
class Form(Generic[R]):
    """A tuned form. `applies` takes the arguments of `run`, and reads no array's values."""

    run: Callable[..., R]
    applies: Callable[..., bool] = lambda *_: True


@dataclass
class Kernel(Generic[R]):
    """A definition with its forms, by platform."""

    reference: Callable[..., R]
    forms: dict[str, Sequence[Form[R]]]
    standard: Standard | None = None

    def __call__(self, options: object, *arrays: object) -> R:
        if is_portable():
            return marked(self.standard, self.reference, options, arrays)

        def choose(platform: str, otherwise: Callable[..., R]) -> Callable[..., R]:
            forms = self.forms.get(platform, ())
            return next((form.run for form in forms if form.applies(options, *arrays)), otherwise)

        default = choose("default", self.reference)
        chosen = {platform: choose(platform, default) for platform in ("cpu", "cuda")}
        special = {name: partial(run, options) for name, run in chosen.items() if run != default}
        if not special:
            return default(options, *arrays)
        return jax.lax.platform_dependent(*arrays, default=partial(default, options), **special)


KERNELS: list[object] = []


def kernel(
    reference: Callable[..., R],
    *,
    cpu: Sequence[Form[R]] = (),
    cuda: Sequence[Form[R]] = (),
    default: Sequence[Form[R]] = (),
    standard: Standard | None = None,
) -> Kernel[R]:
    """`reference`, run as the first form that applies: a platform's, or else one of `default`.

    The platform is chosen when the program is lowered, so a platform's form is traced beside the
    default one. Where that costs too much, make a kernel of the part that differs.

    `standard` declares that the definition is an operation which ONNX has whole.
    """
    made = Kernel(reference, {"cpu": cpu, "cuda": cuda, "default": default}, standard)
    KERNELS.append(made)
    return made


def fixed(*sizes: object) -> bool:
    """Whether none of these sizes is symbolic, as the free sizes of an export are."""
    return all(isinstance(size, int) for size in sizes)

"""Operations that keep whole, during a trace, what PyTorch would take apart or leave out."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from nnkit.interop.gradients import Hooks
from nnkit.interop.torch_api import Module, TorchTensor, torch

_SCHEMAS = {
    "multi_head_attention": (
        "(Tensor query, Tensor key, Tensor value, int heads, Tensor[] weights, Tensor? in_bias, "
        "Tensor? out_bias, Tensor? padding, Tensor? mask, bool causal, float dropout_p, "
        "bool training) -> (Tensor, Tensor)"
    ),
    "recurrent": (
        "(Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layers, "
        "float dropout_p, bool training, bool bidirectional, bool batch_first, str cell) -> Tensor[]"
    ),
    "drop_path": "(Tensor input, float p, bool training) -> Tensor",
    "own_backward": "(Tensor output, Tensor[] inputs, str function) -> Tensor",
    "hook": "(Tensor input, int number) -> Tensor",
    "singular_value": (
        "(Tensor matrix, Tensor left, Tensor right, int iterations, float eps, bool training) "
        "-> Tensor"
    ),
}
_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _attention_shapes(
    query: TorchTensor, key: TorchTensor, value: TorchTensor, heads: int, *_: object
) -> tuple[TorchTensor, TorchTensor]:
    queries, batch, _width = query.shape
    return query.new_empty(query.shape), query.new_empty(batch, heads, queries, key.shape[0])


def _recurrent_shapes(x: TorchTensor, states: Sequence[TorchTensor], *options: Any) -> object:
    bidirectional = options[5]
    outputs = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [outputs, *(state.new_empty(state.shape) for state in states)]


@functools.cache
def _library() -> object:
    """Declares the operations, which last as long as what it returns."""
    library = torch.library.Library("nnkit", "FRAGMENT")
    shapes = {
        "multi_head_attention": _attention_shapes,
        "recurrent": _recurrent_shapes,
        "singular_value": lambda x, *_: x.new_empty(()),
    }
    for name, schema in _SCHEMAS.items():
        library.define(name + schema)
        shape_rule = shapes.get(name, lambda x, *_: torch.empty_like(x))
        torch.library.register_fake(f"nnkit::{name}", shape_rule, lib=library)
    return library


def _arguments(function: Callable[..., object], *args: object, **named: object) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **named)
    bound.apply_defaults()
    return bound.arguments


def _attention(function: Callable[..., object], *args: object, **named: object) -> object:
    given = _arguments(function, *args, **named)
    has_extra_keys = any(given[name] is not None for name in ("bias_k", "static_k", "static_v"))
    if has_extra_keys or given["add_zero_attn"] or given["query"].dim() != 3:
        return function(*args, **named)
    parts = ("q", "k", "v") if given["use_separate_proj_weight"] else ("in",)
    is_causal = given["is_causal"] and given["key_padding_mask"] is None
    output, weights = torch.ops.nnkit.multi_head_attention(
        *(given[name] for name in ("query", "key", "value", "num_heads")),
        [given[f"{part}_proj_weight"] for part in (*parts, "out")],
        *(
            given[name]
            for name in ("in_proj_bias", "out_proj_bias", "key_padding_mask", "attn_mask")
        ),
        is_causal and not given["need_weights"],  # only then does PyTorch trust the hint
        given["dropout_p"],
        given["training"],
    )
    if not given["need_weights"]:
        return output, None
    return output, weights.mean(1) if given["average_attn_weights"] else weights


def _recurrent(cell: str, x: TorchTensor, states: object, *rest: object) -> object:
    states = list(states) if isinstance(states, tuple | list) else [states]
    return tuple(torch.ops.nnkit.recurrent(x, states, *rest, cell))


def _bags(function: Callable[..., object], *args: object, **named: object) -> object:
    """`embedding_bag` over rows of one length, as an embedding and a reduction."""
    given = _arguments(function, *args, **named)
    ids = given["input"]
    if ids.dim() != 2 or given["max_norm"] or given["scale_grad_by_freq"]:
        return function(*args, **named)
    padding = given["padding_idx"]
    vectors = torch.nn.functional.embedding(ids, given["weight"], padding)
    keep = (ids != (-1 if padding is None else padding % len(given["weight"])))[..., None]
    if given["mode"] == "max":
        return vectors.masked_fill(~keep, -torch.inf).max(1).values.masked_fill(~keep.any(1), 0)
    if given["per_sample_weights"] is not None:
        vectors = vectors * given["per_sample_weights"][..., None]
    sums = (vectors * keep).sum(1)
    return sums / keep.sum(1).clamp(min=1) if given["mode"] == "mean" else sums


def _is_never(chances: list[TorchTensor], x: TorchTensor, rate: object = None) -> bool:
    """Whether `x < rate` is layer drop at a rate of 0, which transformers draws for all the same."""
    return any(x is chance for chance in chances) and isinstance(rate, int | float) and rate <= 0


def standing_in(hooks: Hooks) -> Any:
    """A context in which attention and recurrent layers are one operation each."""
    _library()
    cells = {getattr(torch, cell): cell for cell in _CELLS}
    chances: list[TorchTensor] = []  # the single numbers that `torch.rand` has given

    class StandIns(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self,
            function: Callable[..., object],
            types: object,
            args: Sequence[Any] = (),
            kwargs: Mapping[str, object] | None = None,
        ) -> object:
            if function is torch.nn.functional.multi_head_attention_forward:
                return _attention(function, *args, **(kwargs or {}))
            if function is torch.nn.functional.embedding_bag:
                return _bags(function, *args, **(kwargs or {}))
            if function is torch._pack_padded_sequence:
                raise NotImplementedError("a packed sequence has sizes that depend on data.")
            if function in cells and len(args) == 9 and isinstance(args[3], bool):  # not packed
                return _recurrent(cells[function], *args)
            if "dropout" in getattr(function, "__name__", "") and args:
                # In eval mode it may return its input, whose other readers would then read it.
                args = torch.ops.aten.alias(args[0]), *args[1:]
            if function is torch.Tensor.register_hook:
                hooks.note(*args)
            if function is torch.Tensor.lt and _is_never(chances, *args):
                return False
            result: Any = function(*args, **(kwargs or {}))
            if function is torch.rand and not result.ndim:
                chances.append(result)
            return result

    return StandIns()


def _path_rate(module: Module) -> float | None:
    """The rate of stochastic depth, if it is the module of timm, transformers or torchvision."""
    name = type(module).__name__
    if name.endswith("DropPath") and getattr(module, "scale_by_keep", True):
        return getattr(module, "drop_prob", None)
    if name == "StochasticDepth" and getattr(module, "mode", None) == "row":
        return getattr(module, "p", None)
    return None


def _drop_path(module: Module, rate: float, x: TorchTensor) -> TorchTensor:
    return torch.ops.nnkit.drop_path(x, rate, module.training)


def _spectral_norm(norm: Module, weight: TorchTensor) -> TorchTensor:
    """That of `torch.nn.utils.parametrizations`."""
    matrix = norm._reshape_weight_to_matrix(weight)
    options = norm.n_power_iterations, norm.eps, norm.training
    return weight / torch.ops.nnkit.singular_value(matrix, norm._u, norm._v, *options)


def _older_spectral_norm(norm: Any, module: Module, do_power_iteration: bool) -> TorchTensor:
    """That of `torch.nn.utils`, which iterates in the other order."""
    weight, u, v = (getattr(module, f"{norm.name}_{part}") for part in ("orig", "u", "v"))
    matrix = norm.reshape_weight_to_matrix(weight).T
    options = norm.n_power_iterations, norm.eps, do_power_iteration
    return weight / torch.ops.nnkit.singular_value(matrix, v, u, *options)


def _replacements(module: Module) -> Iterator[tuple[object, dict[str, object]]]:
    """The attributes with which a module, or one of its hooks, traces alike in both modes."""
    if rate := _path_rate(module):
        yield module, {"forward": functools.partial(_drop_path, module, float(rate))}
    if isinstance(module, torch.nn.utils.parametrizations._SpectralNorm) and hasattr(module, "_u"):
        yield module, {"forward": functools.partial(_spectral_norm, module)}
    for hook in module._forward_pre_hooks.values():
        if type(hook).__module__ == "torch.nn.utils.spectral_norm":
            yield hook, {"compute_weight": functools.partial(_older_spectral_norm, hook)}
    is_batch_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    if is_batch_norm and module.momentum is None and module.track_running_stats:
        # A plain average: the rule reads the number of batches so far from this.
        yield module, {"momentum": -1.0 - int(module.num_batches_tracked)}


def _length(value: Any) -> object:
    """Python's `len` must give an int, and would fix the batch size."""
    return value.shape[0] if torch.is_tensor(value) and value.dim() else len(value)


@contextmanager
def traceable(root: Module) -> Iterator[None]:
    """Meanwhile modules have their `_replacements`, `len` of a tensor may be a symbol in the files
    of their `forward`, and transformers read no mask's values.
    """
    with ExitStack() as stack:
        for module in root.modules():
            names = getattr(inspect.unwrap(type(module).forward), "__globals__", {})
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = _length
                stack.callback(names.pop, "len")
            for owner, attributes in _replacements(module):
                stack.enter_context(mock.patch.dict(vars(owner), attributes))
        # The answer is only a hint, beside the mask itself.
        stack.enter_context(
            mock.patch.object(
                torch.nn.modules.transformer,
                "_detect_is_causal_mask",
                lambda mask, is_causal=None, size=None: bool(is_causal),
            )
        )
        yield

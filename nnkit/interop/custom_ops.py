"""Custom operators that keep whole, in a trace, what PyTorch would take apart or leave out.

Attention, recurrent layers, stochastic depth and spectral norms become one operator each. Backward
hooks and `autograd.Function`s, which a trace would not show, leave an operator as a marker.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import jax

from nnkit.interop import torch_api
from nnkit.interop.isolation import patched
from nnkit.interop.torch_api import Hook, Module, TorchTensor, torch

_SCHEMAS = {
    "multi_head_attention": (
        "(Tensor query, Tensor key, Tensor value, int heads, Tensor[] weights, Tensor?[] biases, "
        "Tensor? padding, Tensor? mask, bool causal, float dropout_p, bool training) "
        "-> (Tensor, Tensor)"
    ),
    "recurrent": (
        "(str cell, Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layers, "
        "float dropout_p, bool training, bool bidirectional, bool batch_first) -> Tensor[]"
    ),
    "drop_path": "(Tensor input, float p, bool training) -> Tensor",
    "singular_value": (
        "(Tensor matrix, Tensor left, Tensor right, int iterations, float eps, bool training) "
        "-> Tensor"
    ),
    "custom_backward": "(Tensor output, Tensor[] inputs, str function) -> Tensor",
    "hook": "(Tensor input, int number) -> Tensor",
}
_PROBE_SCALES = (1e-6, 1.0, 1e6)  # of the gradients that a hook is tried on, so that clipping shows


def _attention_shapes(query: TorchTensor, key: TorchTensor, _: Any, heads: int, *rest: Any) -> Any:
    queries, batch, _width = query.shape
    return query.new_empty(query.shape), query.new_empty(batch, heads, queries, key.shape[0])


def _recurrent_shapes(cell: str, x: TorchTensor, states: list[TorchTensor], *rest: Any) -> Any:
    bidirectional = rest[-2]
    outputs = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [outputs, *(state.new_empty(state.shape) for state in states)]


@cache
def declare_operators() -> object:
    """Declare `torch.ops.nnkit`, which lasts as long as the cache holds the result."""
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


def _attention(**given: Any) -> object:
    """`multi_head_attention_forward` as one operator, or None for options that it lacks."""
    has_extra_keys = any(given[name] is not None for name in ("bias_k", "static_k", "static_v"))
    if has_extra_keys or given["add_zero_attn"] or given["query"].dim() != 3:
        return None
    parts = ("q", "k", "v", "out") if given["use_separate_proj_weight"] else ("in", "out")
    masks = given["key_padding_mask"], given["attn_mask"]
    output, weights = torch.ops.nnkit.multi_head_attention(
        *(given[name] for name in ("query", "key", "value", "num_heads")),
        [given[f"{part}_proj_weight"] for part in parts],
        [given["in_proj_bias"], given["out_proj_bias"]],
        *masks,
        # PyTorch trusts the hint only then.
        given["is_causal"] and masks[0] is None and not given["need_weights"],
        given["dropout_p"],
        given["training"],
    )
    if not given["need_weights"]:
        return output, None
    return output, weights.mean(1) if given["average_attn_weights"] else weights


def _embedding_bag(input: TorchTensor, weight: TorchTensor, mode: str, **given: Any) -> object:
    """`embedding_bag` as an embedding and a reduction, or None unless the bags have one length."""
    if input.dim() != 2 or given["max_norm"] or given["scale_grad_by_freq"]:
        return None
    padding = given["padding_idx"]
    vectors = torch.nn.functional.embedding(input, weight, padding)
    keep = (input != (-1 if padding is None else padding % len(weight)))[..., None]
    if mode == "max":
        return vectors.masked_fill(~keep, -torch.inf).max(1).values.masked_fill(~keep.any(1), 0)
    if given["per_sample_weights"] is not None:
        vectors = vectors * given["per_sample_weights"][..., None]
    sums = (vectors * keep).sum(1)
    return sums / keep.sum(1).clamp(min=1) if mode == "mean" else sums


def _drop_path_rate(module: Module) -> float | None:
    """The rate of stochastic depth, if the module is that of timm, transformers or torchvision."""
    name = type(module).__name__
    if name.endswith("DropPath") and getattr(module, "scale_by_keep", True):
        return getattr(module, "drop_prob", None)
    if name == "StochasticDepth" and getattr(module, "mode", None) == "row":
        return getattr(module, "p", None)
    return None


def _spectral_norm(norm: Module, weight: TorchTensor) -> TorchTensor:
    """The `forward` of `torch.nn.utils.parametrizations.spectral_norm`."""
    operands = torch_api.spectral_norm_operands(norm, weight)
    options = norm.n_power_iterations, norm.eps, norm.training
    return weight / torch.ops.nnkit.singular_value(*operands, *options)


def _older_spectral_norm(norm: Any, module: Module, inputs: object) -> None:
    """The hook of `torch.nn.utils.spectral_norm`, which iterates in the other order."""
    weight, u, v = (getattr(module, f"{norm.name}_{part}") for part in ("orig", "u", "v"))
    matrix = norm.reshape_weight_to_matrix(weight).T
    options = norm.n_power_iterations, norm.eps, module.training
    setattr(module, norm.name, weight / torch.ops.nnkit.singular_value(matrix, v, u, *options))


def _run_hooks(hooks: Sequence[Hook], gradient: TorchTensor) -> TorchTensor:
    """Each hook returns a new gradient, or changes the one it is given and returns None."""
    gradient = gradient.clone()
    for hook in hooks:
        gradient = gradient if (result := hook(gradient)) is None else result
    return gradient


def hook_factors(hooks: Sequence[Hook], ones: TorchTensor) -> TorchTensor | None:
    """What hooks multiply a gradient shaped like `ones` by, or None if they do something else."""
    noise = torch.randn(ones.shape, generator=torch.Generator().manual_seed(0)).to(ones.device)
    try:
        factors = _run_hooks(hooks, ones.float())
        probes = (scale * noise for scale in _PROBE_SCALES)
        is_linear = all(torch.allclose(_run_hooks(hooks, x), x * factors, atol=0) for x in probes)
    except Exception:  # a hook may raise anything on a gradient that it did not expect
        return None
    return factors if is_linear else None


def _as_tensor_hook(module: Module, hook: Hook, count: int, gradient: TorchTensor) -> Any:
    """Run a module's backward hook, which takes `count` tuples of gradients, on one gradient."""
    result = hook(module, *[(gradient,)] * count)
    return result[0] if isinstance(result, tuple) else result


def _floats(value: object) -> list[TorchTensor]:
    return [x for x in jax.tree.leaves(value) if torch.is_tensor(x) and x.is_floating_point()]


def _marking_backward(forward: Callable[..., object], name: str) -> Callable[..., object]:
    """The `forward` of an `autograd.Function`, followed by a marker for its `backward`."""

    @wraps(forward)
    def run(*args: object, **named: object) -> object:
        torch.set_grad_enabled(False)  # `apply` has done so too, but unseen by the trace
        outputs = forward(*args, **named)
        torch.set_grad_enabled(True)
        # `apply` needs the outputs themselves, so the markers are connected after the trace.
        for y in _floats(outputs):
            torch.ops.nnkit.custom_backward(y, _floats(args), name)
        return outputs

    return run


def _enter_as_no_grad(context: Any) -> None:
    context.no_grad = torch.set_grad_enabled(not context.mode and torch.is_grad_enabled())


def _trust_causal_hint(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """Without a hint, `nn.Transformer` would read the mask's values. It passes the mask on anyway."""
    return bool(is_causal)


class Interceptor:
    """Puts the custom operators into one trace, in place of the module's calls of PyTorch."""

    def __init__(self) -> None:
        self.hooks: list[Hook] = []  # the operator `hook` gives an index into this
        self._draws: list[TorchTensor] = []  # the single numbers that `torch.rand` has given
        self._applying: type | None = None  # the `autograd.Function` being applied with gradients

    def _mark_hook(self, x: TorchTensor, hook: Hook) -> None:
        torch.ops.nnkit.hook(x, len(self.hooks))
        self.hooks.append(hook)

    def _mark_outputs(self, hook: Hook, module: Module, inputs: object, outputs: object) -> None:
        for y in _floats(dict(outputs) if isinstance(outputs, dict) else outputs):
            self._mark_hook(y, hook)

    def _function_attribute(self, function: type, name: str) -> object:
        """Look up an attribute of an `autograd.Function`.

        Its `apply` is built in, and may have been bound to a name long ago. But each call asks for
        `setup_context`, turns gradients off, and then asks for `forward`.
        """
        value = type.__getattribute__(function, name)
        if name == "setup_context":
            self._applying = function if torch.is_grad_enabled() else None
        elif name == "forward" and function is self._applying and not torch.is_grad_enabled():
            self._applying = None
            return _marking_backward(value, function.__name__)
        return value

    def attributes(self, module: Module) -> dict[str, object]:
        """The attributes to give a module for the trace."""
        new: dict[str, object] = {}
        if rate := _drop_path_rate(module):
            new["forward"] = lambda x: torch.ops.nnkit.drop_path(x, float(rate), module.training)
        if torch_api.is_spectral_norm(module):
            new["forward"] = partial(_spectral_norm, module)
        if torch_api.has_cumulative_statistics(module):
            new["momentum"] = -1.0 - int(module.num_batches_tracked)  # which the rule reads back
        tables = [vars(module)[name].copy() for name in torch_api.HOOK_DICTS]
        before_forward, after_forward, *backward_tables = tables
        for key, hook in before_forward.items():
            if type(hook).__module__ == "torch.nn.utils.spectral_norm":
                before_forward[key] = partial(_older_spectral_norm, hook)
        hooks = []
        for count, table in enumerate(backward_tables, 1):
            hooks += [partial(_as_tensor_hook, module, hook, count) for hook in table.values()]
            table.clear()
        if hooks:
            after_forward["mark"] = partial(self._mark_outputs, partial(_run_hooks, hooks))
        return new | dict(zip(torch_api.HOOK_DICTS, tables, strict=True))

    def _call(self, function: Callable[..., Any], args: Sequence[Any], named: Any) -> object:
        """Call one of PyTorch's functions, or what stands for it."""
        functional, name = torch.nn.functional, getattr(function, "__name__", "")
        if function in (functional.multi_head_attention_forward, functional.embedding_bag):
            bound = inspect.signature(function).bind(*args, **named)
            bound.apply_defaults()
            replacement = _embedding_bag if function is functional.embedding_bag else _attention
            if (result := replacement(**bound.arguments)) is not None:
                return result
        if name == torch_api.PACK_SEQUENCE:
            raise NotImplementedError("a packed sequence has sizes that depend on data.")
        is_recurrent = function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
        if is_recurrent and len(args) == 9 and isinstance(args[3], bool):  # and not packed
            states = jax.tree.leaves(args[1])
            return tuple(torch.ops.nnkit.recurrent(name, args[0], states, *args[2:]))
        if "dropout" in name and args:
            # In eval mode it may return its input, whose other readers would then read it.
            args = torch.ops.aten.alias(args[0]), *args[1:]
        if function is torch.Tensor.register_hook:
            self._mark_hook(*args)
        is_layer_drop = function is torch.Tensor.lt and any(args[0] is x for x in self._draws)
        if is_layer_drop and args[1:] and isinstance(args[1], int | float) and args[1] <= 0:
            return False  # transformers draws for layer drop even at a rate of 0
        output = function(*args, **named)
        if function is torch.rand and not output.ndim:
            self._draws.append(output)
        return output

    @contextmanager
    def active(self, traced_parameters: Mapping[int, TorchTensor]) -> Iterator[None]:
        """Intercept this thread's calls of PyTorch.

        `traced_parameters` has the fake tensor for the id of each parameter. A parameter that is
        reached through a closure or a list would otherwise be traced as a constant.
        """

        def traced(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(traced, value))
            return traced_parameters.get(id(value), value)

        class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(_, f: Any, types: Any, args: Any = (), kwargs: Any = ()) -> Any:
                named = {name: traced(value) for name, value in dict(kwargs or ()).items()}
                return self._call(f, traced(args), named)

        metaclass = type(torch.autograd.Function)
        checkpoint = torch.utils.checkpoint.CheckpointFunction  # which only saves memory
        # The patches are for what a `TorchFunctionMode` does not see.
        with (
            Mode(),
            patched(metaclass, "__getattribute__", lambda *args: self._function_attribute(*args)),
            patched(checkpoint, "apply", staticmethod(lambda run, keeps_rng, *args: run(*args))),
            patched(torch.inference_mode, "__enter__", _enter_as_no_grad),
            patched(torch.inference_mode, "__exit__", lambda c, *error: c.no_grad.__exit__(*error)),
            patched(torch.nn.modules.transformer, torch_api.DETECT_CAUSAL_MASK, _trust_causal_hint),
        ):
            yield

"""An imported model takes the training steps that PyTorch does, or raises in training only."""

import random

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as T
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import nnkit as nk
from tests.interop.peers.imports import Written, arrays, check_training, shaken, without_dropout
from tests.interop.peers.test_from_torch import FAMILIES, SIZES, options
from tests.interop.peers.test_rules import CASES
from tests.support import close, labels, normal, refused, swept

VECTORS = 2 * normal(5, 4) + 1
IDS = np.int64([[1, 1, 1, 2], [1, 1, 3, 1], [4, 0, 1, 1]])
LAYER_DROP = {
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 8},
    "bart": {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2},
}


@pytest.mark.parametrize("name", swept(CASES, ["lstm"]))
def test_every_kind_of_operation_trains_as_in_pytorch(name):
    module, *given = CASES[name]
    inputs = [normal(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(given)]
    body = without_dropout(module)

    def forward(m, x, *others):  # so that there is a parameter, and a gradient passes through all
        return m.body(x * m.gain if x.is_floating_point() else x, *others)

    whole = Written(forward, body=body, gain=np.ones((), np.float32))
    check_training(shaken(whole), dict(zip("xyz", inputs, strict=False)), 0.002, 3e-4)


@pytest.mark.parametrize("family", swept(FAMILIES | LAYER_DROP, []))
def test_a_model_of_transformers_trains_as_in_pytorch(family):
    sizes = SIZES | (FAMILIES | LAYER_DROP)[family]
    config = transformers.AutoConfig.for_model(family, **sizes, use_cache=False)
    body = without_dropout(shaken(transformers.AutoModel.from_config(config)))
    module = Written(lambda m, x, y: m.body(input_ids=x, attention_mask=y), body=body)
    mask = np.int64(np.arange(5) < np.array([[5], [3], [2]]))
    check_training(module, {"x": np.int64(labels(20, 3, 5)), "y": mask}, tolerance=3e-4)


def around(middle):
    """A module, or a function of `(self, x)`, between two linear layers."""
    torch.manual_seed(0)
    middle = middle if isinstance(middle, nn.Module) else Written(middle, linear=nn.Linear(4, 4))
    return nn.Sequential(nn.Linear(4, 4), middle, nn.Tanh(), nn.Linear(4, 2))


def hooked(module, register, hook):
    """With a hook on the module, or on a parameter, as in "weight.register_hook"."""
    *path, method = register.split(".")
    getattr(module.get_parameter(".".join(path)) if path else module, method)(hook)
    return module


def value_hook(hook):
    def forward(m, x):
        if x.requires_grad:
            x.register_hook(hook)
        return x

    return forward


def cumulative_norm():
    norm = nn.BatchNorm1d(4, momentum=None)
    norm(torch.tensor(normal(7, 4)))
    return norm


def zero_first_row(gradient):
    gradient[0] = 0


def clamped_without_gradient(m, x):
    y = m.linear(x)
    x = x + 1
    with torch.no_grad():
        y.clamp_(-0.3, 0.3)
        x[:, 1:3].clamp_(min=0.5)
        same = x.contiguous()
    return y * same + x


def gated_in_inference_mode(m, x):
    with torch.inference_mode():
        gate = x.sigmoid()
    return x * gate.clone()


def with_parameters_out_of_sight():
    linear = nn.Linear(4, 4)
    bias = linear.bias
    return Written(lambda m, x: m.linear(x) * bias @ m.kept[0], linear=linear, kept=[linear.weight])


FOLLOWED = {
    "parameters in a closure and a list": with_parameters_out_of_sight,
    "write under no_grad": lambda: clamped_without_gradient,
    "inference mode": lambda: gated_in_inference_mode,
    "plain average": cumulative_norm,
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4), n_power_iterations=2),
    "older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "spectral norm of a kernel, used twice": lambda: Written(
        lambda m, x: m.conv(m.conv(x[..., None]))[..., 1],
        conv=parametrizations.spectral_norm(nn.ConvTranspose1d(4, 4, 2)),
    ),
    "scaled gradient": lambda: hooked(nn.Linear(4, 4), "bias.register_hook", lambda g: -3 * g),
    "mask in place": lambda: hooked(nn.Linear(4, 4), "weight.register_hook", zero_first_row),
    "watched parameter": lambda: hooked(nn.Linear(4, 4), "weight.register_hook", [].append),
    "watched module": lambda: hooked(nn.ELU(), "register_full_backward_hook", lambda *_: None),
    "watched value": lambda: value_hook([].append),
    "checkpoint": lambda: lambda m, x: checkpoint(m.linear, x, use_reentrant=True),
    "newer checkpoint": lambda: lambda m, x: checkpoint(m.linear, x, use_reentrant=False),
    "unused draw": lambda: lambda m, x: x if m.training and torch.rand([]) < 0.0 else m.linear(x),
    "straight through": lambda: lambda m, x: x + (x.round() - x).detach(),
}


KEPT = "plain average, spectral norm, mask in place, checkpoint, parameters in a closure and a list"


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", swept(FOLLOWED, KEPT.split(", ")))
def test_what_a_module_adds_in_training_is_followed(name):
    check_training(around(FOLLOWED[name]()), {"input": VECTORS}, 0.1)


def test_gradients_are_scaled_by_the_frequency_in_the_whole_batch(monkeypatch):
    monkeypatch.setattr("nnkit.training.microbatch.SLICE_BYTES", 1)
    table = nn.Embedding(5, 3, padding_idx=0, scale_grad_by_freq=True)
    _, state = check_training(nn.Sequential(table, nn.Tanh()), {"input": IDS}, 0.1)
    close(state.params["0"]["table"], arrays(table.weight))


def test_dropout_that_only_training_calls_is_followed():
    module = around(lambda m, x: T.dropout(x, 0.25) if m.training else x)
    model, state = nk.from_torch(module, VECTORS)
    assert list(options(model, "rate").values()) == [0.25]
    nk.build(model, mode="train")[1](state, VECTORS, key=0)


@pytest.mark.parametrize("kind", swept(["Dropout", "Dropout1d", "AlphaDropout"], ["Dropout1d"]))
def test_dropout_leaves_the_other_readers_of_its_input_alone(kind):
    module = Written(lambda m, x: (m.drop(x), x + 1), drop=getattr(nn, kind)())
    model, state = nk.from_torch(module, normal(2, 8, 4))
    (_, kept), _ = nk.build(model, mode="train")[1](state, normal(2, 8, 4), key=0)
    close(kept, normal(2, 8, 4) + 1)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Spike(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x > 0).float())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Halved(torch.autograd.Function):
    """Works in place, and has the newer style with `setup_context`."""

    forward = staticmethod(lambda x, factor=0.5: x.mul_(factor))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_dirty(inputs[0]))
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def spike_then_write(m, x):
    y = Spike.apply(x)
    y[:, 1:3].add_(2)
    return y


def function_without_gradients(m, x):
    with torch.no_grad():
        gate = Spike.apply(x)
    return x * gate + Reversal.forward(None, x)


def in_training(change):
    def forward(m, x):
        result = change(m, x) if m.training else None
        return x if result is None else result

    def made():
        module = Written(forward, linear=nn.Linear(4, 4), steps=0)
        module.register_buffer("mean", torch.zeros(4))
        return module

    return made


def either(m, x):
    first, second = x.sin(), x.cos()
    return first * second + (first if m.training else second)


def gradient_in_training_only(m, x):
    with torch.set_grad_enabled(m.training):
        return m.linear(x)


def zero_a_column(m, x):
    x[:, 0] = 0


OTHER = "module '1' .* other operations"
REFUSED = {
    "noise": (in_training(lambda m, x: x + torch.randn_like(x)), OTHER),
    "eval only": (lambda: lambda m, x: x if m.training else x.softmax(1), OTHER),
    "other wiring": (lambda: either, OTHER),
    "other constant": (lambda: lambda m, x: x * torch.tensor([1.0 + m.training]), OTHER),
    "other gradient": (lambda: gradient_in_training_only, "'1.linear' .* other operations"),
    "write to a view": (in_training(zero_a_column), OTHER),
    "buffer in place": (in_training(lambda m, x: m.mean.add_(x.detach().mean(0)) * 0 + x), OTHER),
    "new buffer": (in_training(lambda m, x: setattr(m, "mean", x.detach().mean(0))), "'mean'"),
    "counter": (in_training(lambda m, x: setattr(m, "steps", m.steps + 1)), "attribute 'steps'"),
    "layer drop": (in_training(lambda m, x: x if torch.rand([]) < 0.1 else -x), "cannot be traced"),
    "Python's draw": (in_training(lambda m, x: -x if random.random() < 1e-9 else x), "Python's"),
    "one row": (in_training(lambda m, x: -x if x.shape[0] == 1 else x), "for a batch of 1"),
    "reversal": (lambda: lambda m, x, f=Reversal.apply: f(x), "'Reversal' has a backward"),
    "spike": (lambda: lambda m, x: Spike.apply(x), "'Spike' has a backward"),
    "function in place": (lambda: lambda m, x: Halved.apply(x), "'Halved' has a backward"),
    "identity": (lambda: lambda m, x: Identity.apply(x), "'Identity' has a backward"),
    "written spike": (lambda: spike_then_write, "'Spike' has a backward"),
    "function in training": (in_training(lambda m, x: Identity.apply(x)), OTHER),
    "clipped parameter": (
        lambda: hooked(nn.Linear(4, 4), "weight.register_hook", lambda g: g.clamp(-99, 99)),
        "hook changes the gradient of '1.weight'",
    ),
    "after accumulation": (
        lambda: hooked(nn.Linear(4, 4), "bias.register_post_accumulate_grad_hook", print),
        "hook changes the gradient of '1.bias'",
    ),
    "recurrent parameter": (
        lambda: hooked(
            Written(lambda m, x: m.rnn(x[:, None])[0][:, 0], rnn=nn.GRU(4, 4, batch_first=True)),
            "rnn.weight_hh_l0.register_hook",
            torch.neg,
        ),
        "hook changes the gradient of '1.rnn.weight_hh_l0'",
    ),
    "hooked module": (
        lambda: hooked(nn.ELU(), "register_full_backward_hook", lambda _, g, __: (-g[0],)),
        "hook changes the gradient of a value",
    ),
    "hooked value": (lambda: value_hook(torch.neg), "hook changes the gradient of a value"),
}


def fit(model, state):
    options = {"loss": "mse", "optimizer": optax.sgd(0.1), "progress": False}
    return nk.fit(model, [(VECTORS, normal(5, 2))], state=state, **options)


@pytest.mark.parametrize("name", swept(REFUSED, ["noise", "reversal", "clipped parameter"]))
def test_what_cannot_be_followed_raises_in_training_only(name, tmp_path):
    make, message = REFUSED[name]
    module = around(make())
    nk.save(tmp_path / "model", *nk.from_torch(module, VECTORS))
    model, state = nk.load(tmp_path / "model")
    with torch.no_grad():
        close(nk.compile(model, state)(VECTORS), arrays(module.eval()(torch.tensor(VECTORS))))
    with refused(f"cannot be trained as its PyTorch module is: .*{message}"):
        fit(model, state)
    fit(nk.remove(model, "*training_guard*"), state)


def test_an_auxiliary_head_raises_in_training():
    module = Written(lambda m, x: (m.head(x), x) if m.training else m.head(x), head=nn.Linear(4, 2))
    model, state = nk.from_torch(module, {"x": VECTORS})
    with refused("other outputs"):
        fit(model, state)


def test_a_backward_that_no_gradient_reaches_stops_nothing():
    model, state = nk.from_torch(around(lambda m, x: Reversal.apply(x)), VECTORS)
    fit(model, state.freeze("0/*"))
    with refused("'Reversal' has a backward"):
        jax.grad(lambda x: nk.build(model)[1](state, x).sum())(VECTORS)


def test_a_function_that_is_not_differentiated_stops_nothing():
    check_training(around(function_without_gradients), {"input": VECTORS}, 0.1)


def test_a_part_in_eval_mode_stops_nothing():
    module = around(REFUSED["noise"][0]())
    module[1].eval()
    fit(*nk.from_torch(module, VECTORS))

"""What the tests of `from_torch` share. The module itself is the oracle."""

import copy
import tempfile

import jax
import numpy as np
import optax
import torch
from torch import nn

import nnkit as nk
from tests.support import close, names


class Written(nn.Module):
    """A module from a function of `(self, *inputs)`, with these parts. Arrays become parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_array = isinstance(part, np.ndarray)
            setattr(self, name, nn.Parameter(torch.tensor(part)) if is_array else part)

    def forward(self, x, y=None, z=None):
        return self.function(self, *(value for value in (x, y, z) if value is not None))


def shaken(module):
    """With no weight or statistic at a value, such as 0 or 1, that would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in module.parameters():
            size = 0.2 if weight.ndim < 2 else 0.5 * weight[0].numel() ** -0.5
            weight.add_(size * torch.randn(weight.shape, generator=generator))
        for name, buffer in module.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.add_(0.3 * torch.rand(buffer.shape, generator=generator))
    return module


def arrays(outputs):
    if torch.is_tensor(outputs):
        return outputs.detach().numpy()
    if isinstance(outputs, dict):
        return {key: arrays(part) for key, part in outputs.items()}
    return tuple(arrays(part) for part in outputs if part is not None)


def _weights_and_gradients(module):
    weights = [weight for weight in module.parameters() if weight.grad is not None]
    return [arrays(weight) for weight in weights], [weight.grad.numpy() for weight in weights]


def _by_weight(weights, gradients):
    """Each gradient beside its weight, in the order of the weights' values: so in any layout."""
    weights, gradients = (
        np.concatenate([np.zeros(0), *map(np.ravel, leaves)]) for leaves in (weights, gradients)
    )
    _, places = np.unique(weights, return_inverse=True)
    return np.bincount(places, gradients)


def check_import(module, inputs, rows=2, tolerance=1e-4, training=False):
    """Import on the first rows, save and load, and compare values and all gradients on the whole batch."""
    inputs = {name: torch.as_tensor(x) for name, x in inputs.items()}
    model, state = nk.from_torch(module, tuple(x[:rows] for x in inputs.values()))
    assert not any("training_guard" in name for name in names(model))
    with tempfile.TemporaryDirectory() as folder:
        nk.save(f"{folder}/model.safetensors", model, state)
        model, state = nk.load(f"{folder}/model.safetensors")
    floats = {name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    module.train(training).zero_grad()
    outputs = module(*(x.clone() for x in inputs.values()))
    expected = arrays(outputs)
    tensors = jax.tree.leaves(dict(outputs) if isinstance(outputs, dict) else outputs)
    rng = np.random.default_rng(0)
    directions = [rng.normal(size=y.shape).astype(arrays(y).dtype) for y in tensors]
    pairs = zip(tensors, directions, strict=True)
    sum((y * torch.tensor(d)).sum() for y, d in pairs if y.requires_grad).backward()
    predict = nk.build(model, mode="train" if training else "inference")[1]
    data = arrays(inputs)

    def objective(params, floats):
        y = predict(state.replace(params=params), data | floats, key=0)
        y, new = y if training else (y, state)
        pairs = zip(jax.tree.leaves(y), directions, strict=True)
        return sum((a * d).sum() for a, d in pairs if a.dtype.kind == "f"), (y, new)

    derive = jax.jit(jax.grad(objective, (0, 1), has_aux=True))
    (of_params, of_inputs), (actual, new) = derive(state.params, arrays(floats))
    _near(actual, expected, tolerance)
    _near(of_inputs, {name: x.grad.numpy() for name, x in floats.items()}, tolerance)
    ours = _by_weight(jax.tree.leaves(state.params), jax.tree.leaves(of_params))
    _near(ours, _by_weight(*_weights_and_gradients(module)), tolerance)
    return model, new


def without_dropout(module):
    """A copy in training mode that draws no random numbers."""
    module = copy.deepcopy(module).train()
    for part in module.modules():
        for name in ("p", "dropout", "drop_prob", "attention_dropout"):
            if isinstance(getattr(part, name, None), float):
                setattr(part, name, 0.0)
    return module


def _score(*outputs):
    """One number for each row, to which each value adds in its own way. For either library."""
    rows = [y.reshape(y.shape[0], -1) for y in outputs if "float" in str(y.dtype)]
    to_array = torch.tensor if torch.is_tensor(rows[0]) else np.asarray
    directions = (np.cos(np.arange(y.shape[1], dtype=np.float32)) / y.shape[1] ** 0.5 for y in rows)
    return sum(y @ to_array(direction) for y, direction in zip(rows, directions, strict=True))


def check_training(module, inputs, rate=0.02, tolerance=1e-4):
    """Import, save and load. Three steps of `fit` then change the results as those of PyTorch do."""
    inputs = {name: torch.as_tensor(x) for name, x in inputs.items()}
    model, state = nk.from_torch(module, tuple(x[:2] for x in inputs.values()))
    with tempfile.TemporaryDirectory() as folder:
        nk.save(f"{folder}/model.safetensors", model, state)
        model, state = nk.load(f"{folder}/model.safetensors")
    data = arrays(inputs)
    scored = nk.fn(_score)(*jax.tree.leaves(model))
    targets = np.ones(len(next(iter(data.values()))), np.float32)
    optimizer = optax.chain(optax.clip_by_global_norm(10), optax.sgd(rate, 0.9))
    options = {"loss": "mse", "optimizer": optimizer, "epochs": 3, "progress": False}
    run = nk.fit(scored, [(data, targets)], state=state, **options)

    def outputs():
        results = module(*(x.clone() for x in inputs.values()))
        return jax.tree.leaves(dict(results) if isinstance(results, dict) else results)

    optimizer = torch.optim.SGD(module.parameters(), rate, 0.9)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((_score(*outputs()) - 1).square().mean())
        losses[-1].backward()
        nn.utils.clip_grad_norm_(module.parameters(), 10)
        optimizer.step()
    _near(np.array(run.history["loss"]), arrays(torch.stack(losses)), tolerance)
    module.eval()
    actual = jax.tree.leaves(nk.build(model)[1](run.state, data))
    _near(tuple(actual), arrays(outputs()), tolerance)
    return model, run.state


def _near(actual, expected, tolerance):
    """In units of the largest expected value."""
    unit = max([np.abs(np.float64(a)).max(initial=1e-30) for a in jax.tree.leaves(expected)] or [1])
    close(*jax.tree.map(lambda a: np.asarray(a) / unit, (actual, expected)), tolerance)

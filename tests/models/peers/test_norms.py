"""Weight and spectral norm train as PyTorch's do."""

import jax
import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations

import nnkit as nk
from nnkit import models
from tests.support import close, normal, random_state

RATE = 0.05


def to_torch(kernel):
    return torch.tensor(np.moveaxis(kernel, (-1, -2), (0, 1)))


def convolution(leaves):
    peer = torch.nn.Conv1d(4, 3, 2, bias=False)
    peer.weight.data = to_torch(leaves["kernel"])
    return [peer], lambda x: peer(x.mT).mT


def dense(leaves):
    peer = torch.nn.Linear(4, 3, bias=False)
    peer.weight.data = to_torch(leaves["kernel"])
    return [peer], peer


def attention(leaves):
    peers = {part: dense({"kernel": kernel})[1] for part, kernel in leaves.items()}

    def forward(x):
        parts = [peers[f"{part}_kernel"](x) for part in ("query", "key", "value")]
        return peers["output_kernel"](torch.nn.functional.scaled_dot_product_attention(*parts))

    return peers.values(), forward


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        (nk.dense(3, use_bias=False, name="layer"), dense),
        (nk.conv(3, 2, use_bias=False, name="layer"), convolution),
        (nk.attention(1, use_bias=False, name="layer"), attention),
    ],
    ids=["dense", "conv", "attention"],
)
def test_three_steps_of_descent(norm, layer, twin):
    model = nk.input("x", (None, 5, 4)) >> layer
    state, x = random_state(model), normal(2, 5, 4)
    peers, forward = twin(state.params["layer"])
    model, state = getattr(models, norm)(model, state, "*")
    parameters = []
    for peer in peers:
        options = {"n_power_iterations": 50} if norm == "spectral_norm" else {}
        getattr(parametrizations, norm)(peer, **options)
        _ = peer.weight  # which brings its vectors to where ours start
        peer.parametrizations.weight[0].n_power_iterations = 1
        parameters += peer.parameters()
    optimizer = torch.optim.SGD(parameters, RATE)
    train = nk.build(model, mode="train")[1]

    def loss(params, state):
        y, state = train(state.replace(params=params), x)
        return jax.numpy.sin(y).sum(), (y, state)

    descend = jax.jit(jax.grad(loss, has_aux=True))
    for _ in range(3):
        gradient, (y, state) = descend(state.params, state)
        state = state.replace(
            params=jax.tree.map(lambda a, g: a - RATE * g, state.params, gradient)
        )
        expected = forward(torch.tensor(x))
        close(y, expected.detach().numpy(), 1e-3)
        optimizer.zero_grad()
        expected.sin().sum().backward()
        optimizer.step()

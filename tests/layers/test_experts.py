"""The mixture of experts, against a loop over tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import functional as F
from nnkit import models
from nnkit.compiler.independence.rows import Rows, analyze_rows
from nnkit.compiler.programs import Program
from nnkit.graph.graph import Graph
from tests.support import close, differ, normal, random_like, random_state, refused, same

X = nk.input("x", (None, None, 6))
MODEL = nk.moe(4, 5, balance=0.5, name="moe")(X, mask=nk.input("mask", optional=True))
STATE = random_state(MODEL)
DATA = normal(3, 7, 6)
PARTS = ("router", "gate", "up", "down")


def kernels_of(state):
    return [np.float64(state.params["moe"][f"{part}_kernel"]) for part in PARTS]


def ratings(x, router):
    powers = np.exp(x @ router)
    return powers / powers.sum(-1, keepdims=True)


def by_token(x, router, gate, up, down, top_k=2):
    def one(token):
        shares = ratings(token, router)
        best = np.argsort(-shares)[:top_k]
        gates = token @ gate[best]
        hidden = gates / (1 + np.exp(-gates)) * (token @ up[best])
        return np.einsum("k,kh,khd->d", shares[best] / shares[best].sum(), hidden, down[best])

    return np.apply_along_axis(one, -1, x)


def imbalance(tokens, router):
    shares = ratings(tokens, router)
    loads = np.bincount(np.argsort(-shares)[:, :2].ravel(), minlength=4) / len(tokens)
    return 4 * loads @ shares.mean(0)


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_no_token_is_dropped_however_they_are_routed(top_k):
    router, *stacks = kernels_of(STATE)
    x = np.abs(normal(500, 6))
    lopsided = np.broadcast_to(np.float64([0.3, 0.1, 0.4, 0.2]), (6, 4))
    mixture = jax.jit(lambda *arrays: F.moe(*arrays, top_k=top_k))
    for kernel in (router, lopsided):
        close(mixture(x, kernel, *stacks), by_token(x, kernel, *stacks, top_k), 1e-4)


def test_the_balance_loss_counts_real_tokens_only():
    mask = np.arange(7)[None] < [[7], [2], [0]]
    x = np.where(mask[..., None], DATA, np.nan)
    y, _, aux = nk.build(MODEL, mode="train", aux=True)[1](STATE, {"x": x, "mask": mask})
    close(y[mask], by_token(DATA[mask], *kernels_of(STATE)))
    close(aux["balance"], 0.5 * imbalance(DATA[mask], kernels_of(STATE)[0]))


def test_a_batch_is_padded_but_never_cut_under_the_balance_loss():
    program = Program(Graph(MODEL))
    assert analyze_rows(program, STATE, {"x": DATA}, True).rows == Rows.MASKED
    assert (
        analyze_rows(program, STATE, {"x": DATA}, False, with_losses=False).rows == Rows.INDEPENDENT
    )
    x = normal(5, 7, 6)
    y = by_token(x, *kernels_of(STATE))
    options = {"loss": "mse", "optimizer": optax.sgd(0), "batch_size": 3, "shuffle": False}
    history = nk.fit(MODEL, (x, y), state=STATE, **options, progress=False).history
    first, last = (imbalance(part.reshape(-1, 6), kernels_of(STATE)[0]) for part in (x[:3], x[3:]))
    close(history["loss"][0], 0.5 * (3 * first + 2 * last) / 5, 1e-4)


def test_the_balance_loss_spreads_tokens_over_the_experts():
    x = np.abs(normal(64, 4, 6))
    leaves = STATE.params["moe"] | {"router_kernel": np.float32([[1, 0.9, 0, 0]] * 6)}
    options = {"optimizer": optax.adam(0.05), "epochs": 30, "batch_size": 64, "progress": False}
    state = nk.fit(MODEL, (x, None), state=nk.ModelState({"moe": leaves}), **options).state
    assert imbalance(x.reshape(-1, 6), leaves["router_kernel"]) > 3.8
    assert imbalance(x.reshape(-1, 6), kernels_of(state)[0]) < 2.2


def test_each_expert_starts_as_a_matrix_of_its_own():
    gate = nk.build(nk.input("x", (None, 64)) >> nk.moe(16, 32))[0](0).params["moe_0"][
        "gate_kernel"
    ]
    close(np.var(gate, (1, 2)) * (64 + 32) / 2, np.ones(16), 0.05)
    assert differ(gate[0], gate[1])


@pytest.mark.parametrize("activations", [False, True])
def test_int8_experts_take_adapters_and_save(activations, tmp_path):
    model, state = models.quantize(MODEL, STATE, activations=activations)
    assert list(state.params["moe"]) == ["router_kernel"]
    model, state = models.lora(model, state, "*", rank=2, alpha=2)
    state = state.replace(params=random_like(state.params, scale=0.3))
    nk.save(tmp_path / "model", model, state)
    model, state = nk.load(tmp_path / "model")

    def kernel(params, part):
        levels, steps = (state.buffers["moe"][f"{part}_kernel{end}"] for end in ("", "_step"))
        assert levels.dtype == np.int8
        stack = np.float32(levels) * np.asarray(steps)
        stack = stack.mT if activations else stack
        close(stack, STATE.params["moe"][f"{part}_kernel"], 0.01)
        down, up = (params["moe"][f"{part}_kernel_lora_{end}"] for end in ("down", "up"))
        return stack + jnp.einsum("eir,ro->eio", down, up)

    def rebuilt(params):
        stacks = [kernel(params, part) for part in PARTS[1:]]
        return jnp.sin(F.moe(DATA, state.frozen["moe"]["router_kernel"], *stacks)).sum()

    def stored(params):
        return jnp.sin(nk.build(model)[1](state.replace(params=params), DATA)).sum()

    ours, expected = (jax.jit(jax.value_and_grad(f))(state.params) for f in (stored, rebuilt))
    close(ours, expected, 2e-3 if activations else 1e-4)


def test_adapters_merge_into_experts():
    model, state = models.lora(MODEL, STATE, "moe", rank=2, alpha=2)
    state = state.replace(params=random_like(state.params, scale=0.3))
    merged = models.merge_lora(model, state)[1].unfreeze("*")
    close(nk.build(model)[1](state, DATA), by_token(DATA, *kernels_of(merged)), 1e-4)


def test_bad_requests():
    with refused(r"top_k \(2\) cannot be more than the experts \(1\)"):
        nk.moe(1, 8)
    with refused("balance must be"):
        nk.moe(4, 8, balance=-1)
    with refused("Expected a mask of shape"):
        nk.build(MODEL)[1](STATE, {"x": DATA, "mask": np.ones(7, bool)})
    with refused("Expected up_kernel of shape"):
        F.moe(DATA, *(kernels_of(STATE)[at] for at in (0, 1, 3, 3)))
    same(nk.build(MODEL)[1](STATE, DATA[:0]), DATA[:0])

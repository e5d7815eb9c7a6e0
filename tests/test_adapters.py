"""LoRA and int8."""

from pathlib import Path

import jax
import jax.extend
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from nnkit.graph.pins import Form
from nnkit.weights.int8 import STEP
from nnkit.weights.leaves import Spec, assembled
from nnkit.weights.low_rank import DOWN, UP
from tests.support import close, labels, normal, random_like, random_state, refused, same

BASE = models.llama(vocab_size=31, width=32, depth=1, heads=4, hidden=32, tied=True)
STATE, IDS = random_state(BASE), labels(31, 8, 6)


def output(model, state):
    return nk.build(model)[1](state, IDS)


def tuned(model, state):
    options = {"loss": "cross_entropy", "optimizer": optax.adamw(0.01), "progress": False}
    run = nk.fit(model, (IDS, IDS[:, ::-1]), state=state, epochs=10, **options)
    assert run.history["loss"][-1] < 0.8 * run.history["loss"][0]
    return run.state


def test_lora_trains_saves_and_merges(tmp_path):
    model, start = models.lora(BASE, STATE, ["*/query_kernel", "*/mlp", "tokens"], rank=2, alpha=6)
    close(output(model, start), output(BASE, STATE))
    state = tuned(model, start)
    same(state.frozen, STATE.params)

    models.save_adapters(tmp_path / "adapters", state)
    nk.save(tmp_path / "whole", model, state)
    assert (tmp_path / "adapters").stat().st_size < (tmp_path / "whole").stat().st_size / 5
    same(models.load_adapters(tmp_path / "adapters", start), state)
    same(output(*nk.load(tmp_path / "whole")), output(model, state))
    with refused("Missing: 'blocks/0/attention/key_kernel_lora_down'"):
        models.load_adapters(tmp_path / "adapters", models.lora(BASE, STATE, "*/attention")[1])

    plain, merged = models.merge_lora(model, state)
    adapter = jax.tree.map(np.asarray, state.params["tokens"])
    close(
        merged.frozen["tokens"]["table"],
        STATE.params["tokens"]["table"] + 3 * adapter["table_lora_down"] @ adapter["table_lora_up"],
    )
    assert plain == BASE
    close(output(BASE, merged), output(model, state), 1e-3)
    close(nk.compile(model, state)(IDS), output(model, state), 1e-3)
    same(models.generate(model, state, IDS, 3), models.generate(BASE, merged, IDS, 3))


def test_lora_refuses_what_it_cannot_adapt():
    with refused("matches no dense"):
        models.lora(BASE, STATE, "*norm")
    with refused("already has an adapter"):
        models.lora(*models.lora(BASE, STATE, "*/mlp"), "*")


def test_int8_is_the_model_with_rounded_weights(tmp_path):
    def rounded(weight):
        step = np.abs(weight).max(0) / np.float32(127)
        return np.round(weight / step) * step if weight.ndim == 2 else weight

    model, state = models.quantize(BASE, STATE)
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(held)) for held in (state, STATE)]
    assert sizes[0] < sizes[1] / 3
    nk.save(tmp_path / "model", model, state)
    close(output(*nk.load(tmp_path / "model")), output(BASE, jax.tree.map(rounded, STATE)), 1e-3)
    with refused("only from models.quantize"):
        nk.build(model)[0](0)


def test_lora_on_an_int8_base():
    model, start = models.lora(*models.quantize(BASE, STATE), "*")
    state = tuned(model, start)
    same(state.buffers, start.buffers)
    close(nk.compile(model, state)(IDS), output(model, state), 1e-3)
    with refused("cannot be merged"):
        models.merge_lora(model, state)


def dense_model(kernel):
    model = nk.input("x", (None, len(kernel))) >> nk.dense(kernel.shape[1], use_bias=False)
    return model, nk.ModelState({"dense_0": {"kernel": kernel}})


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_small_update_survives_half_precision(precision):
    model, state = models.lora(*dense_model(np.float32([[8], [-8]])), "*", rank=1, alpha=1)
    update = {"kernel_lora_down": np.float32([[0.003], [0]]), "kernel_lora_up": np.float32([[1]])}
    state, x = state.replace(params={"dense_0": update}), np.ones((1, 2), np.float32)
    close(nk.build(model, precision=precision)[1](state, x), [[0.003]], 2e-5)
    close(nk.compile(model, state, precision=precision)(x), [[0.003]], 2e-5)


def arrays_made(jaxpr):
    for equation in jaxpr.eqns:
        yield from (var.aval for var in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from arrays_made(inner)


@pytest.mark.parametrize("int8", [False, True])
def test_no_step_makes_a_floating_array_as_large_as_an_adapted_weight(int8):
    model = nk.input("ids", (None, 2)) >> nk.embedding(11, 6) >> nk.swiglu(7) >> nk.dense(11)
    model = nk.tie(model, "dense_0/kernel", "embedding_0/table", transpose=True)
    state = random_state(model)
    model, state = models.lora(
        *(models.quantize(model, state) if int8 else (model, state)), "*", rank=2
    )
    predict = nk.build(model)[1]
    gradient = jax.grad(
        lambda params: predict(state.replace(params=params), IDS[:1, :2] % 11).sum()
    )
    made = arrays_made(jax.make_jaxpr(gradient)(state.params).jaxpr)
    shapes = {aval.shape for aval in made if aval.dtype == np.float32}
    assert (2, 11) in shapes
    assert shapes.isdisjoint({(11, 6), (6, 7), (7, 6)} | ({(6, 11)} if int8 else set()))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", [Form(), Form(int8=True), Form(2, 3.0), Form(2, 3.0, True)])
def test_each_form_answers_as_its_matrix(form, transposed):
    levels, steps = labels(255, 4, 4).astype(np.int8), normal(1, 4)
    down, up, x = normal(4, 2), normal(2, 4), normal(2, 3, 4)
    matrix = levels * steps + (1.5 * down @ up if form.rank else 0)
    leaves = {"": levels if form.int8 else levels * steps, STEP: steps, DOWN: down, UP: up}
    matrix, ids = matrix.T if transposed else matrix, np.array([[3, 0], [4, -1]])

    @jax.jit
    def answers(leaves, ids):
        weight = assembled(form, Spec((4, 4), None), lambda end, _: leaves[end])
        weight = weight.transposed() if transposed else weight
        return weight.dense(), weight.matmul(x, steps[0]), weight.rows(ids)

    rows = np.stack([matrix[ids[0]], np.full((2, 4), np.nan)])
    close(answers(leaves, ids), (matrix, x @ matrix + steps, rows), 1e-4, nan=True)


def adapted_mlp(**options):
    model = models.mlp(3, [4], 2)
    return models.lora(model, random_state(model), "dense_0", rank=2, **options)


def test_alpha_is_stored_and_checked(tmp_path):
    model, state = adapted_mlp(alpha=2)
    state = state.replace(params=random_like(state.params))
    models.save_adapters(tmp_path / "adapters", state, model)
    same(models.load_adapters(tmp_path / "adapters", adapted_mlp(alpha=2)[1], model), state)
    default, start = adapted_mlp()
    with refused("saved with alpha=2, but the model has alpha=16"):
        models.load_adapters(tmp_path / "adapters", start, default)


def test_adapters_notice_another_base(tmp_path):
    _, start = adapted_mlp()
    head = jax.tree.map(lambda a: a + 1, start.frozen["classifier"])
    trained = start.replace(frozen=start.frozen | {"classifier": head})
    models.save_adapters(tmp_path / "adapters", trained)
    with pytest.warns(UserWarning, match="frozen leaves 'classifier/bias', 'classifier/kernel'"):
        models.load_adapters(tmp_path / "adapters", start)
    models.save_adapters(tmp_path / "adapters", trained.unfreeze("classifier/*"))
    same(models.load_adapters(tmp_path / "adapters", start), trained.unfreeze("classifier/*"))


def test_adapters_of_release_1_load():
    model, start = adapted_mlp()
    path = Path(__file__).parent / "golden" / "format-1" / "families" / "adapters"
    same(models.load_adapters(path, start, model).params, random_like(start.params))

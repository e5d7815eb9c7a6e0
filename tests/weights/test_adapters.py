"""LoRA and int8."""

import jax
import jax.extend
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from nnkit.graph.weights import LeafSpec
from nnkit.weights.low_rank import DOWN, UP, LoraFormat
from nnkit.weights.plain import PLAIN
from nnkit.weights.quantized import STEP, Int8Format
from tests.support import ROOT, close, labels, normal, random_like, random_state, refused, same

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
    close(output(*models.merge_lora(model, state)), output(model, state), 1e-3)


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
@pytest.mark.parametrize("base", [PLAIN, Int8Format()])
@pytest.mark.parametrize("adapted", [False, True])
def test_each_format_answers_as_its_matrix(base, adapted, transposed):
    format = LoraFormat(base, 2, 3.0) if adapted else base
    levels, steps = labels(255, 4, 4).astype(np.int8), normal(1, 4)
    down, up, x = normal(4, 2), normal(2, 4), normal(2, 3, 4)
    matrix = levels * steps + (1.5 * down @ up if adapted else 0)
    leaves = {"": levels if base != PLAIN else levels * steps, STEP: steps, DOWN: down, UP: up}
    matrix, ids = matrix.T if transposed else matrix, np.array([[3, 0], [4, -1]])

    @jax.jit
    def answers(leaves, ids):
        weight = format.load(LeafSpec((4, 4), None), lambda end, _: leaves[end], None)
        weight = weight.transposed() if transposed else weight
        return weight.dense(), weight.matmul(x, steps[0]), weight.rows(ids)

    rows = np.stack([matrix[ids[0]], np.full((2, 4), np.nan)])
    close(answers(leaves, ids), (matrix, x @ matrix + steps, rows), 1e-4, nan=True)


def adapted_mlp(**options):
    model = models.mlp(3, [4], 2)
    return models.lora(model, random_state(model), "dense_0", rank=2, **options)


@pytest.mark.parametrize("given", [False, True])
def test_alpha_is_stored_and_checked(tmp_path, given):
    model, state = adapted_mlp(alpha=2)
    state = state.replace(params=random_like(state.params))
    nk.save_weights(tmp_path / "weights", state)
    state = nk.load_weights(tmp_path / "weights", model)
    models.save_adapters(tmp_path / "adapters", state, model if given else None)
    same(models.load_adapters(tmp_path / "adapters", adapted_mlp(alpha=2)[1]), state)
    default, start = adapted_mlp()
    with refused("saved with alpha=2, but the model has alpha=16"):
        models.load_adapters(tmp_path / "adapters", start, default if given else None)
    for use in (
        lambda: nk.load_weights(tmp_path / "weights", default),
        lambda: nk.build(default)[1](state, normal(1, 3)),
        lambda: nk.compile(default, state),
        lambda: models.merge_lora(default, state),
    ):
        with refused("made with alpha=2, but the model has alpha=16"):
            use()
    with refused("does not know the alpha"):
        models.save_adapters(tmp_path / "bare", nk.ModelState(state.params, state.frozen))


def test_adapters_refuse_another_base(tmp_path):
    _, start = adapted_mlp()
    head = jax.tree.map(lambda a: a * 1.001, start.frozen["classifier"])
    trained = start.replace(frozen=start.frozen | {"classifier": head})
    models.save_adapters(tmp_path / "adapters", trained)
    with refused("frozen leaves 'classifier/bias', 'classifier/kernel'.*strict=False"):
        models.load_adapters(tmp_path / "adapters", start)
    same(models.load_adapters(tmp_path / "adapters", start, strict=False), start)
    models.save_adapters(tmp_path / "adapters", trained.unfreeze("classifier/*"))
    same(models.load_adapters(tmp_path / "adapters", start), trained.unfreeze("classifier/*"))


def test_a_quantized_or_half_precision_copy_is_the_same_base(tmp_path):
    def cast(state, dtype):
        return jax.tree.map(lambda leaf: np.asarray(leaf).astype(dtype), state)

    def copies(state):
        half = cast(state, "bfloat16")
        pairs = [(BASE, state), (BASE, half), (BASE, cast(state, "float16"))]
        pairs += [(BASE, cast(half, "float32")), models.quantize(BASE, half)]
        pairs += [models.quantize(BASE, state, activations=True)]
        return [models.lora(*pair, "*/attention", rank=1)[1] for pair in pairs]

    tuned = jax.tree.map(np.add, STATE, random_like(STATE, seed=5, scale=0.03))
    same_base, other_base = copies(STATE), copies(tuned)
    for saved in same_base:
        models.save_adapters(tmp_path / "adapters", saved)
        for state, other in zip(same_base, other_base, strict=True):
            same(models.load_adapters(tmp_path / "adapters", state).params, saved.params)
            with refused("other values of the frozen leaves"):
                models.load_adapters(tmp_path / "adapters", other)


def test_merging_into_half_precision_keeps_a_small_update():
    model, state = dense_model(np.array([[8], [-8]], "bfloat16"))
    model, state = models.lora(model, state, "*", rank=1, alpha=1)
    update = {"kernel_lora_down": np.float32([[0.003], [0]]), "kernel_lora_up": np.float32([[1]])}
    model, state = models.merge_lora(model, state.replace(params={"dense_0": update}))
    close(nk.build(model)[1](state, [[1, 1]]), [[0.003]])


def test_adapters_of_release_1_load():
    model, start = adapted_mlp()
    path = ROOT / "tests" / "golden" / "format-1" / "families" / "adapters"
    same(models.load_adapters(path, start, model).params, random_like(start.params))

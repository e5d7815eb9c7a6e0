"""Every family trains, takes LoRA and int8, saves and compiles.

`python -m tests.models.test_families` adds a golden file for a new family. It changes no old one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from nnkit.models.families.family import FAMILIES
from tests.models.families import OPTIONS, TEXT, VARIANTS, example, family
from tests.support import (
    ROOT,
    close,
    differ,
    labels,
    random_like,
    random_state,
    refused,
    same,
    swept,
)

GOLDEN = ROOT / "tests" / "golden" / "families"


def logits_of(outputs):
    return outputs["logits"] if isinstance(outputs, dict) else outputs


def test_the_table_has_every_family():
    names = {name.replace("-", "_") for name in FAMILIES if not name.startswith("clip_")}
    assert names == set(OPTIONS)


def golden(name):
    """The saved model and state of a family, and the logits that they gave for its example."""
    with np.load(GOLDEN / f"{name}.npz") as saved:
        return *nk.load(GOLDEN / f"{name}.safetensors"), saved["logits"]


@pytest.mark.parametrize("name", OPTIONS)
def test_a_golden_file_holds_the_model_of_its_builder_and_gives_its_outputs(name):
    model, state, expected = golden(name)
    assert logits_of(model) == logits_of(family(name)[0])
    close(logits_of(nk.build(model)[1](state, example(name))), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_bfloat16_errs_little_more_than_rounded_weights_do(name):
    model, state, expected = golden(name)
    # In Mixtral's first row two experts tie to 2e-4, and rounding chooses the other.
    rows = slice(1 if name == "mixtral" else 0, None)

    def rounded(array):
        return array.astype(jnp.bfloat16).astype(array.dtype) if array.dtype.kind == "f" else array

    def error(predict, *arguments):
        return np.abs(np.float32(logits_of(predict(*arguments))) - expected)[rows].max()

    of_rounding = error(nk.build(model)[1], *jax.tree.map(rounded, (state, example(name))))
    # Each activation is rounded too, which at most triples the error of these models.
    assert error(nk.build(model, precision="bfloat16")[1], state, example(name)) < 5 * of_rounding


@pytest.mark.slow
@pytest.mark.parametrize("name", swept(OPTIONS, "bert llama mixtral t5 clip convnext".split()))
def test_a_family_takes_lora_and_int8_then_trains_saves_and_compiles(name, tmp_path):
    base, start, before = golden(name)
    x = example(name)
    model, state = models.lora(*models.quantize(base, start), "*", rank=2)
    predict = nk.build(model)[1]
    assert np.abs(logits_of(predict(state, x)) - before).mean() < 0.05 * np.abs(before).mean()

    targets = labels(before.shape[-1], *before.shape[:-1])

    def objective(net, batch, key):
        logits = logits_of(net(batch[0], training=False))
        return nk.losses.cross_entropy(logits, batch[1])

    options = {"optimizer": optax.adam(3e-3), "epochs": 4, "shuffle": False, "progress": False}
    run = nk.fit(model, (x, targets), objective=objective, state=state, **options)
    assert run.history["loss"][-1] < run.history["loss"][0]
    same(run.state.frozen, state.frozen)

    nk.save(tmp_path / "model.safetensors", model, run.state)
    served = nk.compile(*nk.load(tmp_path / "model.safetensors"))
    close(served(x), predict(run.state, x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", swept(OPTIONS, kept=["t5"]))
def test_every_weight_of_a_family_trains(name):
    model, x = family(name)
    model = logits_of(model)
    state = nk.build(model)[0](0)
    shape = jax.eval_shape(nk.build(model)[1], state, x).shape
    data = (x, labels(shape[-1], *shape[:-1]))
    options = {"loss": "cross_entropy", "optimizer": optax.adam(1e-2), "progress": False}
    run = nk.fit(model, data, state=state, epochs=20, shuffle=False, **options)
    assert np.mean(run.history["loss"][-5:]) < run.history["loss"][0]
    for layer, leaves in state.params.items():
        assert differ(run.state.params[layer], leaves), layer


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "modernbert", "bart"])
def test_a_head_is_checked(name):
    with refused("head"):
        getattr(models, name)(**TEXT, head="sentence")
    with refused("takes no classes"):
        getattr(models, name)(**TEXT, head="answers", classes=2)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "modernbert"])
def test_a_depth_is_checked(name):
    with refused("depth"):
        getattr(models, name)(**TEXT | {"depth": -1})


def test_windows_are_given_for_every_block():
    with refused("a bool for each of 2 blocks"):
        models.qwen2(**TEXT, window=4, windowed=[True])


@pytest.mark.parametrize("name", VARIANTS)
def test_options_for_training_and_float16_leave_inference_as_it_is(name):
    model, state = nk.load(GOLDEN / f"{name}_variant.safetensors")
    assert model == family(name, **VARIANTS[name])[0]
    close(nk.build(model)[1](state, example(name)), golden(name)[2], 1e-4)


def in_training(model, state, x, count):
    predict = nk.build(model, mode="train")[1]
    return np.stack([predict(state, x, key=key)[0] for key in range(count)])


def test_layer_drop_skips_each_block_for_the_whole_batch_without_scaling():
    options = {"depth": 2, "decoder_depth": 1, "dropout": 0.0}
    model, x = family("bart", layer_drop=0.25, **options)
    state = random_state(model)

    def with_blocks(*kept):
        params = {n: leaves for n, leaves in state.params.items() if "encoder/blocks" not in n}
        for new, old in enumerate(kept):
            for name, leaves in state.params.items():
                if name.startswith(f"encoder/blocks/{old}/"):
                    params[name.replace(f"/{old}/", f"/{new}/")] = leaves
        shallow = family("bart", **options | {"depth": len(kept)})[0]
        return np.asarray(nk.build(shallow)[1](nk.ModelState(params), x))

    outputs = in_training(model, state, x, 400)
    chances = {(0, 1): 0.75**2, (0,): 0.75 * 0.25, (1,): 0.25 * 0.75, (): 0.25**2}
    shares = [
        np.mean(np.abs(outputs - with_blocks(*kept)).max((1, 2, 3)) < 1e-3) for kept in chances
    ]
    assert sum(shares) == pytest.approx(1)
    assert shares == pytest.approx(list(chances.values()), abs=0.06)


def test_jitter_is_uniform():
    model, _ = family("mixtral", jitter=0.2, depth=1, balance=0)
    ends = nk.extract(model, ("blocks/0/mlp_norm", "blocks/0/jitter"))
    state = random_state(model)
    before, after = in_training(ends, state, {"ids": labels(17, 100, 20)}, 1)[0]
    close(np.quantile(after / before, [0, 0.25, 0.5, 1]), [0.8, 0.9, 1, 1.2], 0.005)


def overflowing_t5(**options):
    """As in Flan-T5, the feed-forward layers give more than float16 holds."""
    model, x = family("t5", dropout=0.0, **options)
    state = nk.build(model)[0](0)
    params = dict(state.params)
    for name in filter(lambda name: name.endswith(("down", "up")), state.params):
        params[name] = {
            "kernel": random_like(params[name]["kernel"]) * (3e3 if "down" in name else 300)
        }
    return model, state.replace(params=params), x


@pytest.mark.parametrize("gated", swept([True, False], [True]))
def test_a_t5_that_outgrows_float16_keeps_its_residual_stream_in_float32(gated):
    narrow, state, x = overflowing_t5(gated=gated)
    model, _, _ = overflowing_t5(gated=gated, wide_residual=True)
    halves = jax.tree.map(lambda leaf: leaf.astype(np.float16), state)
    assert not np.isfinite(nk.build(narrow)[1](halves, x)).all()
    expected = nk.build(narrow)[1](state, x)
    logits = nk.build(model)[1](halves, x)
    assert logits.dtype == np.float16
    close(logits, expected, 0.01)
    close(nk.build(model, precision="float16")[1](state, x), expected, 0.01)


@pytest.mark.sweep
def test_a_gemma_that_outgrows_float16_does_the_same():
    model, x = family("gemma3_text", wide_residual=True, softcap=None)
    state = nk.build(model)[0](0)
    large = {
        name: {"scale": np.full(8, 4e4, np.float32)}
        for name in state.params
        if "output_norm" in name
    }
    state = state.replace(params=state.params | large)
    close(nk.build(model, precision="float16")[1](state, x), nk.build(model)[1](state, x), 0.01)


if __name__ == "__main__":
    GOLDEN.mkdir(exist_ok=True)
    for name in OPTIONS:
        if not (GOLDEN / f"{name}.npz").exists():
            model, x = family(name)
            state = random_state(model)
            nk.save(GOLDEN / f"{name}.safetensors", model, state)
            np.savez(GOLDEN / f"{name}.npz", logits=logits_of(nk.build(model)[1](state, x)))
    for name, options in VARIANTS.items():
        if not (path := GOLDEN / f"{name}_variant.safetensors").exists():
            nk.save(path, family(name, **options)[0], golden(name)[1])

"""LoRA and int8."""

import jax
import numpy as np
import optax

import nnkit as nk
from nnkit import models
from tests.support import close, labels, random_state, refused, same

BASE = models.llama(vocab_size=31, width=32, depth=2, heads=4, hidden=32, tied=True)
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
    own = jax.tree.map(np.asarray, state.params["tokens"])
    close(
        merged.frozen["tokens"]["table"],
        STATE.params["tokens"]["table"] + 3 * own["table_lora_down"] @ own["table_lora_up"],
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
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(own)) for own in (state, STATE)]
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

"""After `warm_up`, no call compiles."""

import json
import shutil

import jax
import numpy as np
import pytest

from nnkit import models
from nnkit.pipelines.batching import bucket_by_shape, warm_up_shapes
from tests.pipelines.checkpoints import edited
from tests.support import close, compilations, labels, no_compilation, refused, swept

COUNTS = (1, 2, 3, 9, 70, 300)
CALLS = {
    "sentence-embedding": lambda pipe, texts: pipe(texts),
    "reranking": lambda pipe, texts: pipe([("q", text) for text in texts]),
    "text-classification": lambda pipe, texts: pipe([*texts, ("a", "b")]),
    "token-classification": lambda pipe, texts: pipe([*texts, "a " * 200]),
    "fill-mask": lambda pipe, texts: pipe([f"{text} [MASK]" for text in texts]),
    "question-answering": lambda pipe, texts: pipe("q", [f"{text} a" * 2 for text in texts]),
    "zero-shot-classification": lambda pipe, texts: pipe(texts, "a, b, c"),
}


def texts_of(count, longest):
    return ["a " * length for length in labels(longest + 1, count)]


@pytest.mark.parametrize("context", [1, 7, 40, 512, 514, 8192])
@pytest.mark.parametrize("tokens", [256, 1024, 16384])
def test_few_shapes_hold_any_list_with_little_padding(context, tokens):
    shapes = warm_up_shapes(context, context, tokens)
    assert len(shapes) <= 4 * context.bit_length()
    assert max(length for _, length in shapes) == context
    for count in (0, 1, 5, 3000):
        lengths = (1 + labels(context, count)).tolist()
        batches = bucket_by_shape(lengths, shapes, tokens)
        assert sorted(place for batch in batches for place in batch.indices) == list(range(count))
        for places, rows, length in batches:
            assert (rows, length) in shapes and len(places) <= rows
            assert max(lengths[place] for place in places) <= length
    assert context < 512 or sum(b.rows * b.length for b in batches) < 1.15 * sum(lengths)
    assert bucket_by_shape([1], shapes, tokens)[0][1:] == (1, min(16, context))


def test_texts_within_max_length_compile_nothing_and_others_still_run(embed):
    warm = embed.replace()
    warm.warm_up(max_length=16)
    lists = [texts_of(count, 14) for count in COUNTS]
    with no_compilation():
        vectors = [warm(texts) for texts in lists]
        warm.state.params["norm"]["scale"] = jax.device_put(
            np.array(warm.state.params["norm"]["scale"])
        )
        warm(lists[3])
    close(vectors[3], embed(lists[3]))
    close(warm(["a " * 40, "b"]), embed(["a " * 40, "b"]))


@pytest.mark.sweep
@pytest.mark.parametrize("task", CALLS)
def test_no_text_compiles(task, pipes, zero_shot):
    pipe = pipes.get(task, zero_shot).replace()
    before = compilations()
    pipe.warm_up(10**6 if task == "reranking" else None)
    assert compilations() - before <= 17
    with no_compilation():
        for count in COUNTS:
            for longest in (3, 20, 55):
                CALLS[task](pipe, texts_of(count, longest))


@pytest.mark.sweep
def test_a_prompt_that_the_pooling_leaves_out_compiles_nothing(folders, tmp_path):
    folder = shutil.copytree(folders["sentence-embedding"], tmp_path / "copy")
    kinds = {"": "Transformer", "1": "Pooling"}
    modules = [{"type": f"sentence_transformers.{kinds[path]}", "path": path} for path in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1").mkdir()
    (folder / "1/config.json").write_text(json.dumps({"include_prompt": False}))
    embed = models.pipeline(folder)
    embed.warm_up(16)
    with no_compilation():
        assert not np.allclose(embed("q a"), embed("a", prompt="q "))


@pytest.mark.parametrize(
    "task", swept(["image-classification", "image-feature-extraction"], ["image-classification"])
)
def test_no_image_compiles(task, pipes):
    pipes[task].warm_up()
    with no_compilation():
        for count in (1, 2, 3, 5, 8, 19):
            pipes[task](np.zeros((count, 5 + count, 9, 3)))


def test_what_cannot_be_warmed_up(pipes, folders, tmp_path):
    with refused("max_length must be an integer of at least 1"):
        pipes["fill-mask"].warm_up(0)
    with refused("'image-classification' reads none"):
        pipes["image-classification"].warm_up(64)
    edited(folders["image-classification"], tmp_path, "preprocessor_config.json", do_resize=False)
    with refused("a shape that depends on its own"):
        models.pipeline(tmp_path).warm_up()

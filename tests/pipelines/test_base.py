"""What all pipelines share: options, `replace`, a state of their own, threads and pickles."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import nnkit as nk
from nnkit import models
from tests.pipelines.checkpoints import TEXTS, edited
from tests.support import (
    close,
    no_compilation,
    normal,
    random_state,
    refused,
    same,
)


def test_bad_options(pipes):
    with refused("no option 'topk'. Did you mean 'top_k'", TypeError):
        pipes["text-classification"]("a", topk=1)
    with refused("Did you mean 'max_new_tokens'", TypeError):
        pipes["text-generation"]("a", max_tokens=1)
    with refused("no option 'truncate'. Did you mean 'truncation'", TypeError):
        pipes["fill-mask"].encode("a", truncate=True)
    with refused("batch_size must be"):
        pipes["sentence-embedding"]("a", batch_size=0)
    with refused("Unknown aggregation_strategy"):
        pipes["token-classification"]("a", aggregation_strategy="word")
    with refused("has no mask to fill"):
        pipes["fill-mask"]("")
    with refused("stands for one token"):
        pipes["fill-mask"]("[MASK]", targets="a b")


@pytest.mark.parametrize("task", ["text-classification", "image-classification"])
@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_a_new_head_does_not_inherit_the_old_ones_function(task, problem, folders, tmp_path):
    pipe = models.pipeline(edited(folders[task], tmp_path, "config.json", problem_type=problem))
    x = ["a b"] if task == "text-classification" else [np.ones((8, 8, 3))]

    def scores(pipe, **options):
        return np.sort([answer["score"] for answer in pipe(x, top_k=None, **options)[0]])

    logits = scores(pipe, function_to_apply="none")
    renamed = pipe.replace(model=pipe.model, labels=["a", "b"])
    close(scores(renamed), logits if problem == "regression" else 1 / (1 + np.exp(-logits)))
    model, state = models.from_pretrained(tmp_path, classes=3)
    new = pipe.replace(model=model, state=state, labels=["a", "b", "c"])
    powers = np.exp(scores(new, function_to_apply="none"))
    close(scores(new), powers / powers.sum())


def test_a_pipeline_keeps_the_alpha_of_its_adapters(classify, tmp_path):
    model, state = models.lora(classify.model, classify.state, "*/attention", rank=1, alpha=2)
    other, start = models.lora(classify.model, classify.state, "*/attention", rank=1, alpha=8)
    pipe = classify.replace(model=model, state=state)
    models.save_adapters(tmp_path / "adapters", pipe.state)
    same(models.load_adapters(tmp_path / "adapters", state), state)
    with refused("saved with alpha=2, but the model has alpha=8"):
        models.load_adapters(tmp_path / "adapters", start)
    with refused("made with alpha=2, but the model has alpha=8"):
        pipe.replace(model=other)(TEXTS)


def test_an_edit_of_the_state_takes_effect(classify):
    arrays = jax.tree.map(np.array, classify.state)
    pipe = classify.replace(state=arrays)
    before = pipe("a b")
    for leaf in jax.tree.leaves(arrays):
        leaf[...] = 0
    same(pipe.state, classify.state)
    bias = np.log(np.float32([1, 3]))
    pipe.state.params["classifier"].update(kernel=np.zeros((8, 2), np.float32), bias=bias)
    assert pipe("a b")[0]["score"] == pytest.approx(0.75)
    with pytest.raises(TypeError, match="immutable"):
        pipe.state.params["classifier"]["bias"][0] = 1
    assert classify("a b") == before


@pytest.mark.parametrize("task", ["sentence-embedding", "reranking", "text-generation"])
def test_a_call_reads_no_file(task, folders, tmp_path):
    folder = tmp_path / "copy"
    source = folders["text-classification" if task == "reranking" else task]
    edited(source, folder, "generation_config.json", max_new_tokens=2)
    roles = ["Transformer"] if task == "reranking" else ["Transformer", "Pooling"]
    modules = [
        {"type": f"sentence_transformers.models.{role}", "path": path}
        for role, path in zip(roles, ["", "1"], strict=False)
    ]
    settings = {"prompts": {"q": "z "}, "default_prompt_name": "q"}
    if task == "reranking":
        settings |= {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Tanh"}
    (folder / "1").mkdir()
    for file, content in [
        ("modules.json", modules),
        ("1/config.json", {}),
        ("sentence_bert_config.json", {"max_seq_length": 6}),
        ("config_sentence_transformers.json", settings),
    ]:
        (folder / file).write_text(json.dumps(content))
    x = [("a b c", "d e f")] if task == "reranking" else "a b c d e f"
    expected = models.pipeline(folder, task=task)(x)
    pipe = models.pipeline(folder, task=task)
    shutil.rmtree(folder)
    for copy in (pipe, pipe.replace(state=pipe.state), pickle.loads(pickle.dumps(pipe))):
        np.testing.assert_equal(copy(x), expected)


def test_a_bare_encoder_gets_the_modules_without_their_files(folders, tmp_path):
    folder = shutil.copytree(folders["sentence-embedding"], tmp_path / "copy")
    kinds = {"": "Transformer", "1": "Pooling", "2": "Dense"}
    modules = [{"type": f"sentence_transformers.{kinds[path]}", "path": path} for path in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    for path, config in [("1", {"pooling_mode": "lasttoken"}), ("2", {})]:
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
    weight = normal(3, 8)
    safetensors.numpy.save_file({"linear.weight": weight}, folder / "2/model.safetensors")
    pipe = models.pipeline(folder)
    bare, state = models.from_pretrained(folder)
    shutil.rmtree(folder)
    last = nk.build(bare)[1](state, pipe.encode("a b"))["hidden"][0, -1]
    copy = pickle.loads(pickle.dumps(pipe)).replace(model=bare, state=state)
    close(copy("a b"), np.tanh(weight @ last))


@pytest.mark.slow
def test_from_strings_through_fit_and_back(embed, folders, tmp_path):
    texts, targets = ["a a", "b", "a", "b b b"] * 4, [0, 1, 0, 1] * 4
    base = folders["sentence-embedding"]
    model, state = models.from_pretrained(base, classes=2)
    options = {"loss": "cross_entropy", "optimizer": optax.adam(0.02), "progress": False}
    run = nk.fit(model, (embed.encode(texts), targets), state=state, epochs=60, **options)
    tuned = embed.replace(model=model, state=run.state, labels=np.array(["A", "B"]))
    assert [answer["label"] for answer in tuned(texts[:4])] == ["A", "B", "A", "B"]
    assert embed.task == "sentence-embedding" and tuned.task == "text-classification"
    models.save_pretrained(tmp_path, tuned.model, tuned.state, like=base, labels=tuned.labels)
    assert models.pipeline(tmp_path)(texts) == tuned(texts)


def test_replace(classify, embed, folders):
    before = classify(TEXTS)
    logits = nk.build(classify.model)[1](classify.state, classify.encode(TEXTS))
    close(np.array([answer["score"] for answer in before]), jax.nn.softmax(logits).max(1))
    other = classify.replace(state=random_state(classify.model, seed=1), labels={1: "y", 0: "n"})
    with no_compilation():
        assert other(TEXTS) != before == classify(TEXTS)
    assert other.labels == other.replace(state=classify.state).labels == ("n", "y")
    squashed = classify.replace(model=classify.model >> nk.softmax())
    assert squashed(TEXTS)[0]["score"] == pytest.approx(before[0]["score"], abs=1e-5)
    bare, state = models.from_pretrained(folders["sentence-embedding"])
    same(embed.replace(model=bare, state=state)(TEXTS), embed(TEXTS))
    with pytest.raises(AttributeError):
        classify.state = other.state


def test_parts_that_do_not_fit(classify, embed, pipes):
    with refused("has 2 classes"):
        classify.replace(labels=["a", "b", "c"])
    with refused("labels must list", TypeError):
        classify.replace(labels="ab")
    with refused("has no labels"):
        embed.replace(labels=["a"])
    with refused("classifier"):
        classify.replace(state=embed.state)
    with refused("one output, of shape .batch, classes."):
        tagger = pipes["token-classification"]
        classify.replace(model=tagger.model, state=tagger.state)
    with refused("gives a model the inputs"):
        classify.replace(model=models.mlp(2, [2], 2))
    with refused("holds a NaN", FloatingPointError):
        classify.replace(state=jax.tree.map(lambda leaf: leaf * np.nan, classify.state))(TEXTS)


def test_threads_and_pickles(classify):
    expected = classify(TEXTS)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classify, [TEXTS] * 8)) == [expected] * 8
    assert pickle.loads(pickle.dumps(classify))(TEXTS) == expected

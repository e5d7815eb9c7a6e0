"""Pipelines on tiny checkpoints, without PyTorch. tests/peers compares their answers with others'."""

import io
import json
import pickle
import shutil
import string
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import transformers
from PIL import Image

import nnkit as nk
from nnkit import models
from nnkit.pipelines import text_generation
from nnkit.pipelines.audio import as_clips
from nnkit.pipelines.batches import planned
from nnkit.pipelines.prompts import TextStream, new_text
from nnkit.pipelines.timestamps import segments_of
from tests.support import (
    close,
    compilations,
    labels,
    no_compilation,
    random_state,
    refused,
    same,
    swept,
)

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
CONTEXT = 64
SIZES = {"width": 8, "depth": 1, "heads": 2, "hidden": 12}
CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SIZES = SIZES | {"vocab_size": len(VOCABULARY), "max_length": CONTEXT}
TEXT_CONFIG = CONFIG | {"vocab_size": len(VOCABULARY), "max_position_embeddings": CONTEXT}
BERT = TEXT_CONFIG | {"model_type": "bert", "intermediate_size": 12}
TEXTS = ["a b c", "", "d e f g h", "z"]


def written(folder, model, architecture, config, **options):
    like = folder / "like"
    like.mkdir()
    (like / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    if "image_size" in config:
        size = {"height": 8, "width": 8}
        transformers.ViTImageProcessorPil(size=size).save_pretrained(like)
    else:
        vocabulary = {token: place for place, token in enumerate(VOCABULARY)}
        transformers.BertTokenizer(vocabulary).save_pretrained(like)
    models.save_pretrained(folder / "model", model, random_state(model), like=like, **options)
    return folder / "model"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def bert(architecture, **options):
        model = models.bert(**TEXT_SIZES, **options)
        return written(tmp_path_factory.mktemp("bert"), model, architecture, BERT)

    gpt2 = TEXT_CONFIG | {
        "model_type": "gpt2",
        "n_inner": 12,
        "bos_token_id": 2,
        "eos_token_id": 99,
    }
    vit = CONFIG | {"model_type": "vit", "intermediate_size": 12, "image_size": 8, "patch_size": 4}
    return {
        "sentence-embedding": bert("BertModel"),
        "text-classification": bert("BertForSequenceClassification", classes=2),
        "token-classification": bert("BertForTokenClassification", classes=3, head="tokens"),
        "fill-mask": bert("BertForMaskedLM", head="vocabulary"),
        "text-generation": written(
            tmp_path_factory.mktemp("gpt2"), models.gpt2(**TEXT_SIZES), "GPT2LMHeadModel", gpt2
        ),
        "image-classification": written(
            tmp_path_factory.mktemp("vit"),
            models.vit(classes=2, size=8, patch=4, **SIZES),
            "ViTForImageClassification",
            vit,
        ),
    }


@pytest.fixture(scope="module")
def pipes(folders):
    rerank = models.pipeline(folders["text-classification"], task="reranking")
    return {task: models.pipeline(folder) for task, folder in folders.items()} | {
        "reranking": rerank
    }


@pytest.fixture
def embed(pipes):
    return pipes["sentence-embedding"]


@pytest.fixture
def classify(pipes):
    return pipes["text-classification"]


@pytest.fixture
def write(pipes):
    return pipes["text-generation"]


def mean_of_tokens(folder, text):
    """From the bare model, on one text without padding."""
    model, state = models.from_pretrained(folder)
    ids = [VOCABULARY.index(token) for token in ["[CLS]", *text.split(), "[SEP]"]]
    return nk.build(model)[1](state, np.array([ids]))["hidden"][0].mean(0)


def test_each_checkpoint_has_its_task_and_an_empty_list_gives_an_empty_result(pipes):
    for task, pipe in pipes.items():
        assert pipe.task == task and task in repr(pipe)
        assert len(pipe([])) == 0
        assert {len(array) for array in pipe.encode([]).values()} == {0}
    assert pipes["sentence-embedding"]([]).shape == (0, 8)


def test_a_task_that_the_checkpoint_lacks(folders):
    with refused("BertModel, which has no head for the task 'fill-mask'.*'sentence-embedding'"):
        models.pipeline(folders["sentence-embedding"], task="fill-mask")
    with refused("no head for the task 'sentence-embedding'"):
        models.pipeline(folders["image-classification"], task="sentence-embedding")
    with refused("Did you mean 'reranking'"):
        models.pipeline(folders["fill-mask"], task="rerank")
    with refused("takes the checkpoint first"):
        models.pipeline("fill-mask")


def test_a_missing_tokenizer_or_extra(folders, tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("tokenizer*", "vocab*")
    shutil.copytree(folders["fill-mask"], tmp_path, ignore=ignored, dirs_exist_ok=True)
    with refused("has no tokenizer", FileNotFoundError):
        models.pipeline(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with refused("'pipelines' extra", ImportError):
        models.pipeline(folders["fill-mask"])


def test_a_checkpoints_own_code_never_runs(folders, tmp_path):
    shutil.copytree(folders["sentence-embedding"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(names))
    try:
        models.pipeline(tmp_path)
    except nk.NNKitError as error:
        assert "runs no code" in str(error)
    assert not (tmp_path / "ran").exists()


def test_a_long_list_keeps_its_order_compiles_little_and_shows_progress(embed, folders, capsys):
    texts = [
        " ".join(VOCABULARY[5 + token] for token in labels(26, n % 60, seed=n)) for n in range(300)
    ]
    before = compilations()
    vectors = embed(texts)
    assert compilations() - before <= 6
    printed = capsys.readouterr()
    assert "300/300 texts" in printed.err and not printed.out
    for place in (0, 17, 299):
        close(vectors[place], mean_of_tokens(folders["sentence-embedding"], texts[place]), 1e-4)
    with no_compilation():
        close(embed(texts[::-1], progress=False), vectors[::-1], 1e-4)
    embed(TEXTS)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("count", [1, 7, 300, 5000])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_batches_hold_each_text_once_in_few_sizes(count, batch_size):
    lengths = (1 + labels(500, count)).tolist()
    batches = planned(lengths, 500, 1024, batch_size)
    assert sorted(place for batch in batches for place in batch.places) == list(range(count))
    for places, rows, length in batches:
        assert len(places) <= rows <= (batch_size or 1024)
        assert max(lengths[place] for place in places) <= length <= 500
    assert len({batch.length for batch in batches}) <= 24


def test_texts_as_users_hold_them(embed):
    expected = embed(TEXTS)
    series = pd.Series(TEXTS, index=[3, 2, 1, 0])
    forms = [tuple(TEXTS), iter(TEXTS), np.array(TEXTS), np.array(TEXTS, object)[:, None], series]
    forms += [series.astype("category"), series.to_frame(), dict(enumerate(TEXTS)).values()]
    for texts in forms:
        same(embed(texts), expected)
    close(embed(np.str_(TEXTS[0])), expected[0])


def test_pairs_as_users_hold_them(pipes):
    rerank = pipes["reranking"]
    pairs = [("a", "b c"), ("d e", "")]
    frame = pd.DataFrame(pairs, columns=["text", "text_pair"])
    forms = [np.array(pairs), frame, frame[["text_pair", "text"]], frame.to_dict("records")]
    for form in [*forms, zip(*frame.T.values, strict=True), tuple(map(list, pairs))]:
        same(rerank(form), rerank(pairs))
    assert rerank.encode(pairs)["types"].tolist() == [[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 0]]
    with refused("takes .query, passage. pairs"):
        rerank(["a", "b", "c"])


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], "Text 1 must be a string, got None"),
        (pd.Series(["a", np.nan]), "Text 1 must be a string, got nan"),
        ([{"text": None}], "Text 0 must be a string"),
        ([b"a"], "Decode it"),
        ([("a", "b")], "must be one string"),
        ({"a", "b"}, "no order"),
        (None, "Expected a text"),
        (["\ud800"], "not valid Unicode"),
        (pd.DataFrame(np.eye(3)), "has the columns"),
    ],
)
def test_what_is_no_text(texts, message, embed):
    with refused(message, Exception):
        embed(texts)


def test_bad_options(pipes):
    with refused("no option 'topk'. Did you mean 'top_k'", TypeError):
        pipes["text-classification"]("a", topk=1)
    with refused("Did you mean 'max_new_tokens'", TypeError):
        pipes["text-generation"]("a", max_tokens=1)
    with refused("batch_size must be"):
        pipes["sentence-embedding"]("a", batch_size=0)
    with refused("Unknown aggregation_strategy"):
        pipes["token-classification"]("a", aggregation_strategy="word")
    with refused("has no mask to fill"):
        pipes["fill-mask"]("")
    with refused("stands for one token"):
        pipes["fill-mask"]("[MASK]", targets="a b")


def test_text_past_the_context_is_cut_only_where_that_is_asked_for(pipes, embed, classify):
    long, start = "a b " * CONTEXT, "a b " * 31
    same(embed.encode(long), embed.encode(start))
    with refused("past the context"):
        embed(long, truncation=False)
    assert pipes["reranking"].encode([("a", long)])["ids"].shape == (1, CONTEXT)
    for task in ("text-classification", "fill-mask", "text-generation", "token-classification"):
        pipe = pipes[task]
        for call in [pipe.encode] if task == "token-classification" else [pipe.encode, pipe]:
            with refused("past the context of 6. tokens.*list: 1.*130 tokens.*truncation=True"):
                call(["[MASK]", long])
        assert pipe.encode(long, truncation=True)["ids"].shape == (1, CONTEXT)
    assert classify(long, truncation=True) == classify(start)
    with refused("has a .MASK. past the context"):
        pipes["fill-mask"](f"[MASK] {long} [MASK]", truncation=True)


def tagger(pipe, tag_of):
    """A pipeline that gives each token the label that `tag_of` has for it, or else "O"."""
    names = list(dict.fromkeys(["O", *tag_of.values()]))
    tokens = pipe.tokenizer.convert_ids_to_tokens(range(len(pipe.tokenizer)))
    table = np.eye(len(names), dtype=np.float32)[[names.index(tag_of.get(t, "O")) for t in tokens]]
    ids, mask = nk.input("ids", (None, None)), nk.input("mask", (None, None), "bool")
    logits = nk.fn(lambda x, keep: x * keep[..., None].astype(x.dtype))(
        ids >> nk.embedding(*table.shape, name="tags"), mask
    )
    state = jax.tree.map(lambda _: table, nk.build(logits)[0](0))
    return pipe.replace(model=logits, state=state, labels=names)


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-X I-X E-X O S-X S-X B-X E-X S-Y", ["X:a b c", "X:e", "X:f", "X:g h", "Y:i"]),
        ("B-X I-X L-X U-X U-X B-X L-X I-X", ["X:a b c", "X:d", "X:e", "X:f g", "X:h"]),
        ("B_X M_X E_X B_X S_X", ["X:a b c", "X:d", "X:e"]),
        ("E-MAIL E-MAIL WORK-OF-ART B-A-B I-A-B", ["E-MAIL:a b", "WORK-OF-ART:c", "A-B:d e"]),
    ],
)
def test_entities_are_the_tagged_spans(tags, entities, pipes):
    tag_of = dict(zip(string.ascii_lowercase, tags.split(), strict=False))
    find = tagger(pipes["token-classification"], tag_of)
    text = " ".join(tag_of)
    for strategy in ("simple", "first"):
        found = find(text, aggregation_strategy=strategy)
        assert [f"{e['entity_group']}:{text[e['start'] : e['end']]}" for e in found] == entities


def test_any_white_space_parts_the_words_of_sentencepiece(folders, tmp_path):
    shutil.copytree(folders["token-classification"], tmp_path, dirs_exist_ok=True)
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", "b", "c"]
    transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(
        tmp_path
    )
    pipe = models.pipeline(tmp_path)
    text = "ab\nabc\tcb\u00a0a\r\nb ab"
    for tag, strategy in [("B-X", "first"), ("S-X", "simple")]:
        find = tagger(pipe, dict.fromkeys(pieces[3:], tag) | {"<unk>": "B-X"})
        found = find(text, aggregation_strategy=strategy)
        assert [text[entity["start"] : entity["end"]].strip() for entity in found] == text.split()


@pytest.mark.parametrize("count", swept([62, 63, 93, 94, 200], [200]))
def test_a_long_text_is_tagged_in_windows(count, pipes):
    pipe = pipes["token-classification"]
    words = [VOCABULARY[5 + token] for token in labels(26, count)]
    options = {"aggregation_strategy": "none", "ignore_labels": []}
    _, tokens = pipe(["a", " ".join(words)], **options)
    assert [(t["word"], t["start"], t["index"]) for t in tokens] == [
        (word, 2 * place, place + 1) for place, word in enumerate(words)
    ]
    size = CONTEXT - 2
    starts = np.array([*range(0, count - size, size // 2), count - size])
    alone = pipe([" ".join(words[start : start + size]) for start in starts], **options)
    for place, token in enumerate(tokens):
        off_centre = np.abs(place - starts - (size - 1) / 2)
        nearest = np.flatnonzero(off_centre == off_centre.min())
        scores = [alone[window][place - starts[window]]["score"] for window in nearest]
        assert np.isclose(scores, token["score"], atol=1e-5).any()


def test_an_entity_spans_windows(pipes):
    find = tagger(pipes["token-classification"], {"a": "B-X", "b": "I-X"})
    (entity,) = find("c " * 40 + "a " + "b " * 100 + "c")
    assert (entity["start"], entity["end"]) == (80, 281)


def edited(source, folder, file, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return folder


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


@pytest.mark.sweep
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


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": True}])
@pytest.mark.sweep
def test_smaller_weights(options, embed, folders, tmp_path):
    small = models.pipeline(folders["sentence-embedding"], **options)
    dtypes = {leaf.dtype.name for leaf in jax.tree.leaves(small.state)}
    assert options.get("dtype", "int8") in dtypes
    assert small(TEXTS).dtype == np.float32
    close(small(TEXTS), embed(TEXTS), 0.05)
    models.save_pretrained(tmp_path, small.model, small.state, like=folders["sentence-embedding"])
    close(models.pipeline(tmp_path)(TEXTS), small(TEXTS), 0.05)


@pytest.mark.sweep
def test_threads_and_pickles(classify):
    expected = classify(TEXTS)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classify, [TEXTS] * 8)) == [expected] * 8
    assert pickle.loads(pickle.dumps(classify))(TEXTS) == expected


def test_generation_continues_as_generate_does(write):
    ids = models.generate(write.model, write.state, [2, 5, 6, 3], 5)[4:]
    text = write.tokenizer.decode(ids, skip_special_tokens=True)
    assert write("a b", max_new_tokens=5) == [{"generated_text": "a b" + text}]
    assert write("a b", max_new_tokens=0) == [{"generated_text": "a b"}]
    with no_compilation():
        write("c d e", max_new_tokens=7)


def test_samples_differ_unless_a_key_is_given(write):
    def sample(**key):
        return write("a", temperature=5.0, max_new_tokens=20, num_return_sequences=2, **key)

    assert sample(key=1) == sample(key=1) != sample(key=2)
    assert sample() != sample()
    assert sample(key=1)[0] != sample(key=1)[1]


@pytest.mark.sweep
def test_a_top_p_of_zero_keeps_the_likeliest_token(write):
    assert write("a", top_p=0, temperature=9.0, max_new_tokens=9) == write("a", max_new_tokens=9)


def test_generation_at_the_end_of_the_context(write):
    with refused("not ended after 2 new tokens, which fill the context of 64.*max_new_tokens=2"):
        write("a " * 60, max_new_tokens=5)
    filled = write("a " * 60, max_new_tokens=2)
    assert write("a " * 60) == write("a " * 60, max_new_tokens=5, truncation=True) == filled
    write("a " * 60, max_new_tokens=1000, eos_token_id=list(range(len(VOCABULARY))))
    options = {"max_new_tokens": 5, "return_full_text": False, "truncation": True}
    (answer,) = write("b " * 90 + "c", **options)
    ids = models.generate(write.model, write.state, [*[6] * 57, 7, 3], 5)[59:]
    assert answer["generated_text"] == write.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("beams", swept([1, 2], [1]))
def test_an_answer_goes_on_to_its_end(beams, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(text_generation, "NEW_TOKENS", 2)
    monkeypatch.setattr(text_generation, "LONGEST_ANSWER", 20)
    template = "{{ messages[0].content }}"
    folder = edited(
        folders["text-generation"], tmp_path, "tokenizer_config.json", chat_template=template
    )
    chat = models.pipeline(folder)
    chats = [[{"role": "user", "content": text}] for text in ("a", "b c d")]
    letters = range(5, len(VOCABULARY))
    options = {"num_beams": beams, "no_repeat_ngram_size": 1, "suppress_tokens": [0, 1, 2, 3, 4]}
    with refused("prompt 1 has not ended after 20 new tokens, the most without a max_new_tokens"):
        chat(chats, **options)
    assert chat(chats, truncation=True, **options) == chat(chats, max_new_tokens=20, **options)
    options |= {"min_new_tokens": 9, "eos_token_id": list(letters)[::3], "return_full_text": False}
    answers = chat(chats, **options)
    assert answers == chat(chats, max_new_tokens=20, **options)
    assert all(len(answer["generated_text"].split()) >= 10 for (answer,) in answers)
    if beams == 1:
        pieces = []
        chat(chats[0], stream=pieces.append, **options)
        assert "".join(pieces) == answers[0][0]["generated_text"]


def test_what_generation_refuses(write):
    with refused("no chat template"):
        write([{"role": "user", "content": "a"}])
    with refused('"role" and "content"', TypeError):
        write([{"role": "user"}])
    with refused("stream follows one text"):
        write(["a", "b"], stream=print, max_new_tokens=2)
    with refused("give num_beams=1"):
        write("a", stream=print, beams=2, max_new_tokens=2)
    with refused("counts the prompt too"):
        write("a b c", max_length=4)
    with refused("there is one beam"):
        write("a", length_penalty=2.0)
    sizes = "max_new_tokens max_length min_length min_new_tokens num_beams num_return_sequences"
    for name in [*sizes.split(), "no_repeat_ngram_size", "eos_token_id"]:
        with refused(f"{name} can be at most"):
            write("a", **{name: 10**12})


def test_a_setting_that_is_not_followed_is_refused_where_it_acts(write, folders, tmp_path):
    def writer(**settings):
        file = "generation_config.json"
        folder = edited(folders["text-generation"], tmp_path, file, max_new_tokens=2, **settings)
        return models.pipeline(folder)

    expected = write("a", max_new_tokens=2)
    idle = {"typical_p": 0.5, "num_beam_groups": 2, "sequence_bias": None, "guidance_scale": 1}
    pipe = writer(length_penalty=2.0, use_cache=True, **idle)
    assert pipe("a") == expected
    with refused("typical_p=0.5, which nnkit does not follow.*typical_p=None"):
        pipe("a", do_sample=True)
    with refused("num_beam_groups=2, which nnkit does not follow"):
        pipe("a", num_beams=2)
    pipe = writer(stop_strings=["b"], do_sample=True, num_beams=2, **dict.fromkeys(idle))
    with refused("stop_strings=.'b'., do_sample=True, which nnkit does not follow with beams"):
        pipe("a")
    assert pipe("a", stop_strings=None, do_sample=False, num_beams=1) == expected


def test_new_text_keeps_every_leading_space():
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "▁▁", "<0x20>"]
    llama = transformers.LlamaTokenizer({token: at for at, token in enumerate(tokens)}, [])
    t5 = transformers.T5Tokenizer([(token, -1.0) for token in tokens], extra_ids=0)
    for tokenizer in (llama, t5):
        for ids in ([6, 5], [3, 3, 4], [6], [2, 5], [4, 5], []):
            text = "".join(tokens[token] for token in ids if token > 2).replace("▁", " ")
            assert new_text(tokenizer, ids, follows=True) == text
    assert new_text(llama, [7, 5], follows=True) == "  a"


def test_a_stream_keeps_characters_whole_and_the_first_space():
    tokens = ["<unk>", "<s>", "</s>", "▁a", "b", "<0xC3>", "<0xA9>"]
    tokenizer = transformers.LlamaTokenizer({token: at for at, token in enumerate(tokens)}, [])
    ids = [3, 5, 6, 5, 6, 4, 3]
    pieces = []
    stream = TextStream(tokenizer, pieces.append, follows=True)
    for token in ids:
        stream(np.array([token]))
    assert pieces == [" a", "é", "é", "b", " a"]
    assert new_text(tokenizer, ids, follows=False) == "aééb a"


def test_images_as_users_hold_them(pipes, tmp_path):
    see = pipes["image-classification"]
    pixels = labels(256, 8, 8, 3).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    opaque = np.pad(pixels, [(0, 0), (0, 0), (0, 1)], constant_values=255)
    forms = [
        pixels,
        pixels / 255,
        pixels.astype(np.int64),
        pixels.astype(np.uint16) * 257,
        opaque,
    ]
    forms += [np.moveaxis(pixels, -1, 0), jax.numpy.asarray(pixels), Image.fromarray(pixels)]
    forms += [tmp_path / "a.png", str(tmp_path / "a.png"), (tmp_path / "a.png").read_bytes()]
    for form in forms:
        close(see.encode(form)["images"], pixels[None] / 127.5 - 1)
    assert see(np.stack([pixels] * 2)) == see([pixels] * 2)
    assert see(pixels)[0]["label"] == see([pixels])[0][0]["label"]
    (tmp_path / "b.png").write_text("no")
    with refused("Image 1 .*b.png.* is damaged"):
        see([pixels, tmp_path / "b.png"])
    with refused("normalizes them itself"):
        see(pixels / 127.5 - 1)
    with refused("Cannot read", FileNotFoundError):
        see(tmp_path / "c.png")


def as_file(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_the_dtype_of_an_image_says_what_is_white(pipes):
    see = pipes["image-classification"]
    dark = np.full((8, 8), 200, np.uint16)
    files = [as_file(Image.fromarray(dark), kind) for kind in ("PNG", "TIFF", "PPM")]
    for form in [dark, dark.astype(">u2"), *files, np.ones((8, 8), int), np.full((8, 8), 1 / 255)]:
        close(see.encode(form)["images"], np.full((1, 8, 8, 3), 1 / 127.5 - 1))
    ringing = np.linspace(-0.1, 1.1, 64).reshape(8, 8)
    close(see.encode(ringing)["images"][0, ..., 0], 2 * ringing.clip(0, 1) - 1, 0.005)
    close(see.encode(ringing > 0.5)["images"][0, ..., 0], 2.0 * (ringing > 0.5) - 1)
    floats = np.float32(255 * ringing.clip(0, 1))
    for form in (floats, Image.fromarray(floats), ringing * np.nan, np.full((8, 8), 256)):
        with refused("where black is 0 and white is"):
            see(form)


def test_what_is_transparent_is_laid_over_white(pipes):
    see = pipes["image-classification"]
    pixels = labels(256, 8, 8, 4).astype(np.uint8)
    alpha = pixels[..., 3:] / 255
    laid = pixels[..., :3] * alpha + 255 * (1 - alpha)
    for form in (
        pixels,
        pixels / 255,
        np.moveaxis(pixels, -1, 0),
        as_file(Image.fromarray(pixels)),
    ):
        close(see.encode(form)["images"][0], laid / 127.5 - 1, 0.005)
    ink = np.eye(8, dtype=np.uint8)
    palette = Image.fromarray(ink)
    palette.putpalette([0] * 6)
    forms = [
        Image.fromarray(np.stack([0 * ink, 255 * ink], -1)),
        as_file(palette, transparency=0),
        as_file(Image.fromarray(1 - ink), transparency=1),
        as_file(Image.fromarray(1 - ink.astype(np.uint16)), transparency=1),
    ]
    for form in forms:
        close(see.encode(form)["images"][0, ..., 0], 1 - 2.0 * ink)


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)


def test_audio_as_users_hold_it():
    stereo = np.stack([1.5 * tone(44100), 0.5 * tone(44100)])
    forms = [
        {"raw": tone(16000), "sampling_rate": 16000},
        {"array": tone(8000).tolist(), "sampling_rate": 8000.0, "path": "a.wav"},
        (stereo, 44100),
        (np.int64(44100), (stereo.T * 32768).astype(np.int16)),
        [(tone(48000) * 128 + 128.5).astype(np.uint8), 48000],
    ]
    for form in forms:
        (clip,), single = as_clips(form, None, 16000)
        assert single and clip.dtype == np.float32
        close(clip[100:-100], tone(16000)[100:-100], 0.01)
    assert len(as_clips(forms, None, 16000)[0]) == len(forms)
    assert len(as_clips([tone(8000), tone(8000)[:5]], 8000, 16000)[0]) == 2


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (tone(8000), "needs its sampling rate"),
        ("a.wav", "Read a file with"),
        ((np.array([np.nan]), 8000), "holds a NaN"),
        ((tone(8000) * 32768, 8000), "peaks at 16384"),
        ((np.ones((20, 30)), 8000), "several clips as a list"),
        ((tone(8000), 16), "sampling_rate must be"),
        (([1, 2, 3], 8000), "tells no scale"),
    ],
)
def test_what_is_no_audio(audio, message):
    with refused(message, Exception):
        as_clips(audio, None, 16000)


@pytest.mark.parametrize(
    ("tokens", "segments", "next_start"),
    [
        ([1, 2], [([1, 2], 0, 50)], 50),
        ([100, 1, 110, 112, 2, 130], [([1], 0, 10), ([2], 12, 30)], 50),
        ([100, 1, 110, 112, 2], [([1], 0, 10)], 10),
        ([103, 1, 110, 110], [([1], 3, 10)], 10),
        ([103, 1], [([1], 3, 50)], 50),
        ([], [], 50),
    ],
)
def test_a_broken_segment_is_left_for_the_next_window(tokens, segments, next_start):
    assert segments_of(tokens, 100, 50) == (segments, next_start)


def test_a_decoder_that_ran_out_of_room_goes_on_from_its_last_segment():
    assert segments_of([100, 1, 110], 100, 50, ran_out=True) == ([([1], 0, 10)], 10)
    assert segments_of([100, 1, 110, 112, 2], 100, 50, ran_out=True) == ([([1], 0, 10)], 10)

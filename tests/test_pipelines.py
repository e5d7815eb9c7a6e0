"""Pipelines on tiny checkpoints, without PyTorch. tests/peers compares their answers with others'."""

import json
import pickle
import shutil
import string
import sys
import warnings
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
from nnkit.models.pipelines.audio import as_clips
from nnkit.models.pipelines.batches import planned
from nnkit.models.pipelines.prompts import TextStream, new_text
from nnkit.models.pipelines.timestamps import segments_of
from tests.support import close, compilations, labels, no_compilation, random_state, refused, same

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


def test_nothing_is_cut_in_silence(pipes, embed):
    long = "a b " * CONTEXT
    with pytest.warns(UserWarning, match="context of 64 tokens was cut") as caught:
        close(embed(["c", long])[1], embed("a b " * 31), 1e-4)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="was cut"):
        assert embed.encode(long)["ids"].shape == (1, CONTEXT)
    with pytest.warns(UserWarning, match="was cut"):
        pipes["token-classification"](long)
    with pytest.warns(UserWarning, match="was cut"), refused("past the context"):
        pipes["fill-mask"](f"[MASK] {long} [MASK]")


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


@pytest.mark.sweep
def test_sampling_follows_its_key(write):
    def sample(key):
        return write("a", temperature=5.0, max_new_tokens=9, num_return_sequences=2, key=key)

    assert sample(1) == sample(1) != sample(2)
    assert sample(1)[0] != sample(1)[1]


@pytest.mark.sweep
def test_generation_at_the_end_of_the_context(write):
    with pytest.warns(UserWarning, match="cut short, after 2 new tokens"):
        write("a " * 60, max_new_tokens=5)
    with pytest.warns(UserWarning, match="only its last 59 tokens"):
        (answer,) = write("b " * 90 + "c", max_new_tokens=5, return_full_text=False)
    ids = models.generate(write.model, write.state, [*[6] * 57, 7, 3], 5)[59:]
    assert answer["generated_text"] == write.tokenizer.decode(ids, skip_special_tokens=True)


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


def test_a_setting_that_is_not_followed_warns(folders, tmp_path):
    shutil.copytree(folders["text-generation"], tmp_path, dirs_exist_ok=True)
    settings = {"max_new_tokens": 2, "typical_p": 1.0, "use_cache": True, "sequence_bias": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with warnings.catch_warnings(action="error"):
        models.pipeline(tmp_path)("a")
    settings |= {"typical_p": 0.5, "stop_strings": ["b"]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="does not follow: 'typical_p', 'stop_strings'"):
        models.pipeline(tmp_path)("a")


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
        pixels.astype(np.float32),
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

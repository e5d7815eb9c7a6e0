"""Each setting of sentence-transformers' files gives that library's results, or is refused."""

import inspect
import json
import re
import shutil

import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer import modules

from nnkit import models
from nnkit.models.hub import sentence_transformers as reader
from tests.pipelines.peers.tiny import ENCODER, TEMPLATE, WORD_PIECES, byte_level, edit, saved
from tests.support import close, refused, swept

TEXTS = ["The Cat sat.", "the [MASK] [SEP] cat", "", "the cat sat " * 30]
PAIRS = [("The cat", "a cat sat"), ("why?", ""), ("cat", TEXTS[-1])]
FILE = "sentence_bert_config.json"
WHOLE = "config_sentence_transformers.json"
PARTS = TEMPLATE.replace("m.content", "m.content[0].text")


def giving(output, name="token_embeddings", **more):
    text = {"method": "forward", "method_output_name": output} | more
    return {"modality_config": {"text": text}, "module_output_name": name}


FOLLOWED = {
    "lower case": {"do_lower_case": True},
    "length": {"max_seq_length": 9},
    "tokenizer_args": {
        "max_seq_length": 30,
        "tokenizer_args": {"model_max_length": 7, "do_lower_case": True, "truncation_side": "left"},
    },
    "processor_kwargs": {"processor_kwargs": {"split_special_tokens": True, "token": "x"}},
    "config_args": {"config_args": {"layer_norm_eps": 0.5, "hidden_act": "relu"}},
    "config_kwargs": {"config_kwargs": {"layer_norm_eps": 0.5}},
    "processing": {"processing_kwargs": {"text": {"max_length": 6, "padding": "max_length"}}},
    "inner layer": giving(["hidden_states", 1]),
    "from the end": giving(["hidden_states", -2]),
    "last layer": giving(["hidden_states", -1]),
    "idle": {
        "query_length": 4,
        "document_length": 5,
        "unpad_inputs": False,
        "model_args": {"attn_implementation": "eager", "trust_remote_code": True},
    },
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    vocabulary = {token: place for place, token in enumerate(WORD_PIECES)}
    cased = transformers.BertTokenizer(vocabulary, do_lower_case=False)
    encoder = saved(folder / "encoder", "BertModel", cased, **ENCODER | {"num_hidden_layers": 3})
    parts = [modules.Transformer(encoder), modules.Pooling(16), modules.Normalize()]
    SentenceTransformer(modules=parts).save(str(folder / "whole"), create_model_card=False)
    return folder / "whole"


@pytest.fixture
def folder(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "copy")


def assert_embeddings(folder, texts=TEXTS, **call):
    ours = models.pipeline(folder, task="sentence-embedding")
    close(ours(texts, **call), SentenceTransformer(str(folder)).encode(texts, **call), 1e-4)


def edit_modules(folder, change):
    path = folder / "modules.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("case", swept(FOLLOWED, ["lower case", "tokenizer_args", "config_args"]))
def test_a_setting_is_followed(case, folder):
    edit(folder / FILE, **FOLLOWED[case])
    assert_embeddings(folder)


@pytest.mark.sweep
def test_texts_without_special_tokens(folder):
    edit(folder / FILE, processing_kwargs={"common": {"add_special_tokens": False}})
    assert_embeddings(folder, TEXTS[:2])


@pytest.mark.parametrize("name", swept(["roberta", "xlm-roberta", "distilbert"], ["roberta"]))
def test_the_older_names_of_the_file(name, folder):
    (folder / FILE).unlink()
    edit(folder / f"sentence_{name}_config.json", max_seq_length=5)
    assert_embeddings(folder)


def test_the_poolers_output(folder):
    edit(folder / FILE, **giving("pooler_output", "sentence_embedding"))
    edit_modules(folder, lambda listed: listed[::2])
    assert_embeddings(folder)


@pytest.mark.sweep
def test_settings_count_only_beside_a_list_of_modules(folder):
    edit(folder / FILE, max_seq_length=5)
    (folder / "modules.json").unlink()
    assert_embeddings(folder)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        (FILE, {"transformer_task": "fill-mask"}, "transformer_task 'fill-mask'"),
        (FILE, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (FILE, {"new_setting": 1}, "new_setting"),
        (FILE, {"tokenizer_args": {"tokenizer_file": "other.json"}}, "tokenizer_file"),
        (FILE, {"tokenizer_args": 3}, "must be a JSON object"),
        (FILE, {"model_args": {"variant": "fp16"}}, "variant"),
        (FILE, {"config_args": {"position_embedding_type": "relative_key"}}, "relative_key"),
        (FILE, {"processing_kwargs": {"text": {"truncation": False}}}, "truncation"),
        (FILE, {"processing_kwargs": {"chat_template": {"restore_suffix": False}}}, "restore"),
        (FILE, giving("attentions"), "method_output_name 'attentions'"),
        (FILE, giving(["hidden_states", 4]), "method_output_name 'hidden_states', 4"),
        (FILE, giving("pooler_output"), "'pooler_output' as 'token_embeddings'"),
        (FILE, giving("last_hidden_state", method="get_text_features"), "the method"),
        (WHOLE, {"model_type": "SparseEncoder"}, "a SparseEncoder"),
        (WHOLE, {"default_prompt_name": "title"}, "default prompt 'title'"),
        ("1_Pooling/config.json", {"pooling_mode_median_tokens": True}, "median"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "Normalize module"),
    ],
)
def test_a_setting_is_refused_when_the_pipeline_is_made(file, settings, message, folder):
    edit(folder / file, **settings)
    with refused(message):
        models.pipeline(folder)


@pytest.mark.parametrize("change", [{"type": "custom.Transformer"}, {"path": "0_Transformer"}])
def test_another_transformer_than_the_checkpoints_is_refused(change, folder):
    edit_modules(folder, lambda listed: [listed[0] | change, *listed[1:]])
    with refused(next(iter(change.values()))):
        models.pipeline(folder)


def decoder(folder, architecture, template, **options):
    tokenizer = byte_level(transformers.GPT2Tokenizer, chat_template=template, pad_token="<pad>")
    return saved(folder, architecture, tokenizer, pad_token_id=1, **ENCODER, **options)


@pytest.mark.parametrize("form", swept(["flat", "parts"], ["flat"]))
def test_a_decoders_texts_go_through_its_chat_template(form, tmp_path):
    folder = decoder(tmp_path, "LlamaForCausalLM", TEMPLATE if form == "flat" else PARTS)
    assert_embeddings(folder)
    assert_embeddings(folder, prompt="Find:")
    model, state = models.from_pretrained(folder, classes=2)
    with refused("a classifier reads it plain"):
        models.pipeline(folder, task="sentence-embedding").replace(
            model=model, state=state, labels=["a", "b"]
        )


@pytest.mark.sweep
def test_the_files_say_whether_there_is_a_chat(tmp_path):
    first = modules.Transformer(decoder(tmp_path / "decoder", "LlamaForCausalLM", TEMPLATE))
    parts = [first, modules.Pooling(16, ("mean", "lasttoken"), include_prompt=False)]
    SentenceTransformer(modules=parts).save(str(tmp_path), create_model_card=False)
    edit(tmp_path / FILE, processing_kwargs={"chat_template": {"add_generation_prompt": True}})
    assert_embeddings(tmp_path, prompt="Find:")
    (tmp_path / FILE).write_text("{}")
    assert_embeddings(tmp_path, prompt="Find:")


@pytest.mark.sweep
def test_a_rerankers_pairs_go_through_its_chat_template(tmp_path):
    folder = decoder(tmp_path, "LlamaForSequenceClassification", TEMPLATE, num_labels=1)
    ours = models.pipeline(folder, task="reranking")
    close(ours(PAIRS), CrossEncoder(folder).predict(PAIRS), 1e-4)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with refused("leaves out a message"):
        models.pipeline(folder, task="reranking")


@pytest.mark.sweep
def test_a_reranker_follows_its_own_files_and_not_an_embedders(folder):
    edit(folder / FILE, max_seq_length=5)
    options = ENCODER | {"num_labels": 1}
    saved(folder, "BertForSequenceClassification", byte_level(), **options)
    theirs = CrossEncoder(str(folder), prompts={"q": "Q: "}, default_prompt_name="q")
    plain = theirs.predict(PAIRS, prompt="")
    close(models.pipeline(folder, task="reranking")(PAIRS), plain, 1e-4)
    theirs.save(str(folder), create_model_card=False)
    edit(folder / FILE, max_seq_length=12, do_lower_case=True)
    close(models.pipeline(folder)(PAIRS), CrossEncoder(str(folder)).predict(PAIRS), 1e-4)
    edit(folder / WHOLE, activation_fn="torch.nn.Softplus")
    with refused("activation_fn 'torch.nn.Softplus'"):
        models.pipeline(folder)


def test_every_setting_that_the_library_reads_is_accounted_for():
    def parameters(module):
        return set(inspect.signature(module).parameters)

    known = {*reader._TRANSFORMER_KEYS, *reader._IDLE_KEYS}
    assert parameters(modules.Transformer) - known == {
        "model_name_or_path",
        "tokenizer_name_or_path",  # refused, as is any other
    }
    assert parameters(modules.Pooling) <= set(reader._POOLING_KEYS)
    assert set(modules.Pooling.POOLING_MODES) == set(reader._POOLING_FLAGS.values())
    assert parameters(modules.Normalize) == {"module_input_name", "module_output_name"}
    from_weights = {"in_features", "out_features", "bias", "init_weight", "init_bias"}
    read = parameters(modules.Normalize) | {"activation_function", "use_residual"}
    assert parameters(modules.Dense) == from_weights | read

    kinds = (BaseModel, SentenceTransformer, CrossEncoder)
    source = "".join(inspect.getsource(kind._parse_model_config) for kind in kinds)
    followed = {"prompts", "default_prompt_name", "truncate_dim", "activation_fn"}
    idle = {"similarity_fn_name", "keep_in_fp32_modules"}
    assert set(re.findall(r'model_config(?:\.get\(|\[)"(\w+)"', source)) == followed | idle
    source = inspect.getsource(modules.Transformer.load_config)
    assert re.findall(r'"(sentence_[\w-]+\.json)"', source) == reader._TRANSFORMER_FILES

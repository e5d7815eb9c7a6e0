"""What `from_torch` gives is an ordinary model, and what it cannot follow it refuses."""

import copy
import os

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as T

import nnkit as nk
from nnkit.graph.graph import Graph
from tests.export.exports import exported
from tests.interop.peers.imports import Written, arrays, check_import, shaken
from tests.support import close, differ, labels, names, normal, python, refused, same, swept

IMAGES, STEPS, VECTORS = normal(6, 3, 6, 6), normal(3, 5, 4), normal(3, 4)


class DropPath(nn.Module):
    def __init__(self, drop_prob):
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x):
        if not self.training:
            return x
        keep = torch.rand(len(x), *[1] * (x.ndim - 1)) > self.drop_prob
        return x * keep / (1 - self.drop_prob)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4, momentum=0.3)
        self.relu = nn.ReLU(inplace=True)
        self.gain = nn.Parameter(torch.ones(4, 1, 1))

    def forward(self, x):
        y = self.gain * self.relu(self.norm(self.conv(x)))
        y += x
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3)
        self.blocks = nn.Sequential(Block())
        self.head = nn.Linear(64, 3)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).reshape(len(images), -1) / 2)


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    module = shaken(Net()).eval()
    return module, *nk.from_torch(module, torch.tensor(IMAGES[:1]))


def predicted(model, state, x):
    return nk.build(model)[1](state, x)


def options(model, option):
    steps = Graph(model).steps
    return {step.name: step.layer.options[option] for step in steps if option in step.layer.options}


def test_layers_have_their_modules_names_and_channels_last(net):
    module, model, state = net
    assert set(state.params) == {
        "stem",
        "head",
        *(f"blocks/0/{n}" for n in ("conv", "norm", "gain")),
    }
    assert {"images", "blocks/0/relu", "blocks/0/relu_1"} < set(names(model))
    features = module.blocks(module.stem(torch.tensor(IMAGES))).permute(0, 2, 3, 1)
    close(predicted(nk.extract(model, "blocks"), state, IMAGES), arrays(features))


def test_a_block_can_be_removed_and_the_head_replaced(net):
    module, model, state = net
    shorter = copy.deepcopy(module)
    shorter.blocks = nn.Identity()
    expected = arrays(shorter(torch.tensor(IMAGES)))
    close(predicted(nk.remove(model, "blocks/0"), state, IMAGES), expected)
    model = nk.replace(model, "head", nk.dense(7))
    assert predicted(model, nk.build(model)[0](0, start=state), IMAGES).shape == (6, 7)


def test_fit_takes_the_steps_that_pytorch_does(net):
    module, model, state = net
    module = copy.deepcopy(module).train()
    targets = labels(3, 6)
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for rows in (slice(4), slice(4, 6)):
        optimizer.zero_grad()
        logits = module(torch.tensor(IMAGES[rows]))
        T.cross_entropy(logits, torch.tensor(targets[rows]).long()).backward()
        optimizer.step()
    run = nk.fit(
        model,
        (IMAGES, targets),
        state=state,
        loss="cross_entropy",
        optimizer=optax.sgd(0.05),
        batch_size=4,
        shuffle=False,
        progress=False,
    )
    close(run.state.buffers["blocks/0/norm"]["var"], arrays(module.blocks[0].norm.running_var))
    close(predicted(model, run.state, IMAGES), arrays(module.eval()(torch.tensor(IMAGES))), 1e-4)


@pytest.mark.slow
def test_it_loads_without_pytorch(net, tmp_path):
    module, model, state = net
    nk.save(tmp_path / "net.safetensors", model, state)
    np.save(tmp_path / "x.npy", IMAGES)
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy as np, nnkit as nk
        model, state = nk.load(sys.argv[1] + "net.safetensors")
        np.save(sys.argv[1] + "y.npy", nk.compile(model, state)(np.load(sys.argv[1] + "x.npy")))
        try:
            nk.from_torch(None, None)
        except ImportError as error:
            print(error)
    """
    assert "'torch' extra" in python("-c", code, f"{tmp_path}{os.sep}")
    close(np.load(tmp_path / "y.npy"), arrays(module(torch.tensor(IMAGES))))


def test_a_transformer_layer_is_attention_with_its_rates_and_takes_lora():
    module = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.25, batch_first=True).eval()
    padding = np.arange(5) >= np.array([[5], [3], [1]])
    x = {"src": STEPS, "src_key_padding_mask": padding}
    model, state = nk.from_torch(module, x)
    assert set(state.params) == {"self_attn", "linear1", "linear2", "norm1", "norm2"}
    assert options(model, "dropout") == {"self_attn": 0.25}
    assert options(model, "rate") == dict.fromkeys(["dropout", "dropout1", "dropout2"], 0.25)
    adapted, start = nk.models.lora(model, state, "self_attn/query_kernel", rank=2)
    assert list(start.params) == ["self_attn"]
    close(predicted(adapted, start, x), predicted(model, state, x))


def test_what_the_user_has_frozen_or_put_in_eval_mode_stays_so():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), DropPath(0.2))
    module[0].requires_grad_(False)
    module[1].eval()
    module[2].eval()
    before = copy.deepcopy(module.state_dict())
    model, state = nk.from_torch(module, VECTORS.astype(np.float64))
    assert (list(state.frozen), list(state.params)) == (["0"], ["1"])
    assert options(model, "rate") == {"3": 0.2}
    same(nk.build(model, mode="train")[1](state, VECTORS, key=0)[1].buffers, state.buffers)
    assert [part.training for part in module.modules()] == [True, True, False, False, True]
    assert "forward" not in vars(module[3]) and "len" not in globals()
    same(arrays(dict(module.state_dict())), arrays(dict(before)))


def test_the_state_is_a_copy():
    module = nn.Linear(4, 2)
    _, state = nk.from_torch(module, VECTORS)
    nn.init.zeros_(module.bias)
    assert differ(state.params["dense_0"]["bias"], np.zeros(2))


def test_a_half_precision_module_comes_in_as_float32():
    module = nn.Sequential(nn.Linear(4, 3), nn.GELU()).bfloat16()
    model, state = nk.from_torch(module, VECTORS)
    assert {leaf.dtype for leaf in jax.tree.leaves(state)} == {np.dtype("float32")}
    close(predicted(model, state, VECTORS), arrays(module.float()(torch.tensor(VECTORS))))


def test_inputs_and_outputs_in_containers():
    module = Written(
        lambda m, x, y: {"sum": [m.x(x["a"]) + y * x["b"][0]], "absent": None}, x=nn.Linear(4, 4)
    )
    with pytest.warns(UserWarning, match="No output depends on 'x_b_1'"):
        model, state = nk.from_torch(module, ({"a": VECTORS, "b": [VECTORS, VECTORS]}, 3))
    expected = arrays(module.x(torch.tensor(VECTORS))) + 6 * VECTORS
    close(predicted(model, state, {"x_a": VECTORS, "x_b_0": 2 * VECTORS}), {"sum": (expected,)})


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * m.calls


def writing(m, x):
    m.norm.running_mean += x.mean(0)
    return x


REFUSED = {
    r"operation 'fft_rfft'.* module 'inner.1' \(Written\), at .*imports.py": (
        lambda m, x: torch.fft.rfft(x).abs()
    ),
    r"module 'inner.1' \(Written\), at .*test_from_torch.py.* depends on the values": (
        lambda m, x: x if x.sum() > 0 else -x
    ),
    "'inner.1'.* depends on data|depends on data.*'inner.1'": lambda m, x: x + x[x > 0].sum(),
    "random numbers in eval mode, in the module 'inner.1'": lambda m, x: x + torch.randn(4),
    "drops values in eval mode too": lambda m, x: T.dropout(x, 0.5),
    "changes a parameter or a buffer": writing,
    "differs from the module in its output for the example": counting,
    "differs .* for a batch of 2 rows|batch size is not free": lambda m, x: (
        -x if x.shape[0] % 2 else x
    ),
    "differs .* for a batch of 1 ": lambda m, x: x if x.shape[0] == 1 else x - x.mean(0),
    "differs .* for a batch of 32 ": lambda m, x: -x if x.shape[0] == 32 else x,
    "differs .* for a batch of 7 ": lambda m, x: x if x.shape[0] % 7 else -x,
    "differs .* a batch of 1 rows": lambda m, x: x.view(-1, 2, 2).squeeze().softmax(1),
    "'remainder' on an integer that may need more than 32 bits": lambda m, x: (
        (x.long() * 1000003).flip(1) % 10
    ),
    "output is an integer that may need more than 32 bits": lambda m, x: x.long() * 1000003,
    "batch size is not free": lambda m, x: x if x.shape[0] < 8 else -x,
    "one size of axis 0 only.*batch_first": lambda m, x: x.view(3, 2, 2),
    "batch size as a number": lambda m, x: x + x.shape[0],
    r"output has the shape \(4, batch\).*batch_first": lambda m, x: x.T,
    r"output\[1\] has the shape \(\)": lambda m, x: (x, x.mean()),
    "fails on the example, in the module 'inner.1'": lambda m, x: x @ x,
    "'inner.1'.*a packed sequence": lambda m, x: (
        nn.utils.rnn.pack_padded_sequence(x, torch.ones(x.shape[0]), True).data
    ),
    "holds NaN": lambda m, x: (x - 100).log(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_followed_is_refused(message):
    inner = nn.Sequential(nn.Linear(4, 4), Written(REFUSED[message], norm=nn.BatchNorm1d(4)))
    with refused(message):
        nk.from_torch(Written(lambda m, x: m.inner(x), inner=inner), VECTORS)


@pytest.mark.parametrize(
    "module",
    [
        Written(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 2)),
        nn.TransformerEncoderLayer(4, 2, 8),
        nn.LSTM(4, 2, batch_first=True),
    ],
    ids=["recurrent", "attention", "final state"],
)
def test_the_batch_must_come_first(module):
    with refused("batch_first=True"):
        nk.from_torch(module, STEPS)


def test_a_branch_for_one_row_shows_on_an_example_of_zeros():
    with refused("differs .* for a batch of 1 "):
        nk.from_torch(Written(lambda m, x: x if x.shape[0] == 1 else x * 2), torch.zeros(2, 4))


def test_a_branch_shows_in_code_that_has_no_file():
    forward = eval("lambda m, x: x if x.shape[0] == 1 else x * 2")
    with refused("differs .* for a batch of 1 "):
        nk.from_torch(Written(forward), VECTORS)


def test_a_branch_or_a_squeeze_that_changes_no_value_is_imported():
    def forward(m, x):
        y = m.linear(x[:1] if x.shape[0] == 1 else x)
        return y.squeeze(), y[:, None].squeeze().log_softmax(1)  # which fails on one row

    module = Written(forward, linear=nn.Linear(4, 2))
    close(
        predicted(*nk.from_torch(module, VECTORS), VECTORS), arrays(module(torch.tensor(VECTORS)))
    )


def test_rounded_quotients_are_those_of_pytorch():
    def quotients(m, x):
        modes = [x.div(y, rounding_mode=mode) for y in (0.3, -41, 7) for mode in ("trunc", "floor")]
        return *modes, (x / 41).floor(), (x / 0.3).long(), x.long().div(-7, rounding_mode="trunc")

    module = Written(quotients)
    steps = np.arange(-250, 250, dtype=np.float32)
    x = np.concatenate([steps * 0.3, steps * 41, 10 * normal(1000)]).reshape(-1, 2)
    same(predicted(*nk.from_torch(module, x[:2] % 1), x), arrays(module(torch.tensor(x))))


def hashes(m, ids):
    mixed = ids * 2654435761
    mixed ^= mixed >> 16
    mixed *= 31
    return (
        ids * 1000003 % 1000,
        (ids[:, :1] * 31 + ids[:, 1:]).fmod(1009),
        (ids * torch.tensor([3, 2**40 + 1])).sum(1) % 97,
        (mixed & 0xFFFFFFFF) % 1000,
        ((ids << 20) // 2**30).float(),
        (ids + ids > 2**31 + 5) | (ids**2 < 100),
        (7 - ids * 3).div(-1024, rounding_mode="trunc"),
        (ids * 2**20)[:, None] * 0.5,
        ids % 2**32 // 4,
    )


def test_arithmetic_on_int64_keeps_64_bits(tmp_path):
    module = Written(hashes)
    nk.save(tmp_path / "model", *nk.from_torch(module, np.int64([[0, 1], [2, 3]])))
    model, state = nk.load(tmp_path / "model")
    ids = np.int64([[5, 2**31 - 1], [-70000, 123456789], [50000, 2**30 + 3]])
    expected = arrays(module(torch.tensor(ids)))
    same(predicted(model, state, ids), expected)
    same(tuple(exported(tmp_path, model, state)(np.int32(ids))), expected)


def test_large_offsets_that_only_index_are_imported():
    def pick(m, x, y):
        places = y + torch.arange(x.shape[0])[:, None] * 70000
        return x.repeat(1, 17500).flatten()[places.view(-1)].view(-1, 2)

    x = {"x": VECTORS, "y": np.int64([[0, 5], [69999, 2], [3, 3]])}
    expected = arrays(Written(pick)(*map(torch.tensor, x.values())))
    same(predicted(*nk.from_torch(Written(pick), x), x), expected)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_bad_arguments():
    module = nn.Linear(4, 2)
    with refused("got OrderedDict.*load_state_dict", TypeError):
        nk.from_torch(module.state_dict(), VECTORS)
    with refused("not its shape", TypeError):
        nk.from_torch(module, (3, 4))
    with refused(r"does not fit Linear.forward", TypeError):
        nk.from_torch(module, (VECTORS, VECTORS))
    with refused("not scripted", TypeError):
        nk.from_torch(nn.Sequential(torch.jit.script(module)), VECTORS)
    with refused("meta device"):
        nk.from_torch(nn.Linear(4, 2, device="meta"), VECTORS)
    with refused("share no batch size"):
        nk.from_torch(nn.Bilinear(4, 4, 1), (VECTORS, VECTORS[:2]))


SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "bert": {"intermediate_size": 16},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "llama": {"intermediate_size": 16, "num_key_value_heads": 1},
    "mpnet": {"intermediate_size": 16},
    "albert": {"intermediate_size": 16, "embedding_size": 4, "num_hidden_layers": 2},
    "gemma2": {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 4},
    "gpt_neox": {"intermediate_size": 16, "hidden_size": 16},
}


@pytest.mark.parametrize("family", swept(FAMILIES, ["gpt2"]))
def test_a_model_of_transformers(family):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family], use_cache=False)
    body = shaken(transformers.AutoModel.from_config(config))
    module = Written(lambda m, x, y: m.body(input_ids=x, attention_mask=y), body=body)
    mask = np.int64(np.arange(5) < np.array([[5], [3], [2]]))
    model, _ = check_import(module, {"x": np.int64(labels(20, 3, 5)), "y": mask})
    if family == "gpt2":
        assert options(model, "units")["body/h/0/attn/c_attn"] == 24
        assert list(options(model, "dropout").values()) == [0.1]

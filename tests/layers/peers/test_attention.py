"""RoPE's forms, T5's buckets, attention's bias and weights, and Mixtral's experts, beside the originals."""

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.t5.modeling_t5 import T5Attention

import nnkit as nk
from nnkit import functional as F
from nnkit.functional.positions import bucket_table
from tests.support import close, labels, normal, random_state, same

CONTEXT = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", **CONTEXT}


@pytest.mark.parametrize("share", [1.0, 0.5])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **CONTEXT},
        YARN,
        YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3},
        YARN | {"mscale": 0.7, "mscale_all_dim": 2.0},
    ],
    ids=lambda scaling: "-".join(map(str, scaling.values())),
)
def test_rope_equals_that_of_transformers(scaling, share):
    scaling = scaling | {"rope_theta": 500.0, "partial_rotary_factor": share}
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 256}
    rotary = neox.GPTNeoXRotaryEmbedding(
        transformers.GPTNeoXConfig(**sizes, rope_parameters=dict(scaling))
    )
    x, positions = normal(2, 9, 2, 32), labels(200, 2, 9)
    heads = torch.tensor(x).transpose(1, 2)
    turned, _ = neox.apply_rotary_pos_emb(heads, heads, *rotary(heads, torch.tensor(positions)))
    close(F.rope(x, positions=positions, scaling=scaling), turned.transpose(1, 2).numpy(), 1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_buckets_equal_those_of_t5(causal):
    for buckets in (4, 6, 7, 8, 16, 20, 32, 64, 320):
        for far in (buckets, 3 * buckets, 200, 243, 256, 512, 800, 1000, 4096):
            offsets = torch.arange(-far, far + 1)
            expected = T5Attention._relative_position_bucket(offsets, not causal, buckets, far)
            same(bucket_table(buckets, far, causal), expected.numpy())


def test_a_bias_a_window_and_their_gradients_equal_those_of_pytorch():
    arrays = [normal(2, 2, 150, 8, seed=seed) for seed in range(3)] + [normal(1, 2, 150, 150)]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    far = (torch.arange(150)[:, None] - torch.arange(150)).abs() >= 20
    attend = torch.nn.functional.scaled_dot_product_attention
    total = attend(*tensors[:3], tensors[3].masked_fill(far, -np.inf), scale=0.5).sin().sum()
    total.backward()

    def ours(arrays):
        heads = [array.swapaxes(1, 2) for array in arrays[:3]]
        return jax.numpy.sin(F.attention(*heads, bias=arrays[3], window=20, scale=0.5)).sum()

    expected = total.detach().numpy(), [tensor.grad.numpy() for tensor in tensors]
    close(jax.jit(jax.value_and_grad(ours))(arrays), expected, 1e-4)


def test_experts_and_their_loss_equal_those_of_mixtral():
    model = nk.moe(5, 12, top_k=3, balance=1)(nk.input("x", (None, None, 8)), mask=nk.input("mask"))
    data = {"x": normal(3, 9, 8), "mask": np.arange(9)[None] < [[9], [4], [1]]}
    state = random_state(model, data)
    leaves = {leaf: torch.tensor(array).mT for leaf, array in state.params["moe_0"].items()}
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    block = mixtral.MixtralSparseMoeBlock(
        transformers.MixtralConfig(**sizes, num_local_experts=5, num_experts_per_tok=3)
    )
    block.load_state_dict(
        {
            "gate.weight": leaves["router_kernel"],
            "experts.gate_up_proj": torch.cat([leaves["gate_kernel"], leaves["up_kernel"]], 1),
            "experts.down_proj": leaves["down_kernel"],
        }
    )
    x = torch.tensor(data["x"])
    logits = x.reshape(-1, 8) @ leaves["router_kernel"].T
    loss = mixtral.load_balancing_loss_func((logits,), 5, 3, torch.tensor(data["mask"]))
    y, _, aux = nk.build(model, mode="train", aux=True)[1](state, data)
    close((y, aux["balance"]), (block(x).detach().numpy(), loss.numpy()), 1e-4)

"""Greedy decoding of a Llama in bfloat16 with a static cache, in PyTorch alone."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KIND = {"device": DEVICE, "dtype": torch.bfloat16}


def rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width, heads, kv_heads, hidden):
        super().__init__()
        self.size = width // heads
        self.counts = [heads, kv_heads, kv_heads]
        self.attention_norm = nn.RMSNorm(width, 1e-6, **KIND)
        self.qkv = nn.Linear(width, sum(self.counts) * self.size, bias=False, **KIND)
        self.output = nn.Linear(width, width, bias=False, **KIND)
        self.mlp_norm = nn.RMSNorm(width, 1e-6, **KIND)
        self.gate_and_up = nn.Linear(width, 2 * hidden, bias=False, **KIND)
        self.down = nn.Linear(hidden, width, bias=False, **KIND)

    def forward(self, x, cache, positions, waves, seen):
        parts = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.size)).transpose(1, 2)
        query, key, value = parts.split(self.counts, 1)
        keys = cache[0].index_copy_(2, positions, rotated(key, *waves))
        values = cache[1].index_copy_(2, positions, value)
        query = rotated(query, *waves)
        mixed = F.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, vocab_size, width, depth, heads, kv_heads, hidden):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width, **KIND)
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads, hidden) for _ in range(depth))
        self.norm = nn.RMSNorm(width, 1e-6, **KIND)
        size = width // heads
        self.frequencies = 10_000 ** (-torch.arange(0, size, 2, device=DEVICE) / size)
        self.requires_grad_(False)

    def forward(self, ids, positions, caches):
        """The next token of each row."""
        angles = positions[:, None] * self.frequencies
        waves = angles.cos(), angles.sin()
        seen = torch.arange(caches[0][0].shape[2], device=DEVICE) <= positions[:, None]
        x = self.tokens(ids)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache, positions, waves, seen)
        return F.linear(self.norm(x[:, -1:]), self.tokens.weight).argmax(-1)


@torch.no_grad()
def generate(model, step, ids, caches, count):
    positions = torch.arange(ids.shape[1], device=DEVICE)
    tokens = [model(ids, positions, caches)]
    position = positions[-1:].clone()
    for _ in range(count - 1):
        position += 1
        tokens.append(step(tokens[-1], position, caches).clone())
    return torch.cat(tokens, 1).cpu()


def generators(model, ids, capacity):
    """Functions of the number of new tokens: eager and, on a GPU, compiled to a CUDA graph."""
    ids = torch.tensor(ids, device=DEVICE)
    shape = (len(ids), model.blocks[0].counts[1], capacity, model.blocks[0].size)
    caches = [[torch.zeros(shape, **KIND) for _ in "kv"] for _ in model.blocks]
    steps = {"PyTorch eager": model}
    if DEVICE == "cuda":
        for pair in caches:
            for array in pair:
                torch._dynamo.mark_static_address(array)
        steps["torch.compile"] = torch.compile(model, mode="reduce-overhead", dynamic=False)
    return {name: partial(generate, model, step, ids, caches) for name, step in steps.items()}

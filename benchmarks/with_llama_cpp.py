"""llama.cpp on a Llama of the given sizes, with random weights. It times its tokens itself."""

import json
import os
import subprocess
from functools import partial

import gguf
import numpy as np


def write(path, vocab_size, width, depth, heads, kv_heads, hidden):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(vocab_size)
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_block_count(depth)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_feed_forward_length(hidden)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    keys = width // heads * kv_heads
    block = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    shapes = {"token_embd": (vocab_size, width), "output_norm": (width,)}  # the head is tied
    for number in range(depth):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in block.items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", 0.02 * rng.standard_normal(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_time(path, tokens):
    threads = len(os.sched_getaffinity(0))
    options = f"-p 0 -n {tokens} -r 1 -t {threads} -o json".split()
    done = subprocess.run(["llama-bench", "-m", path, *options], check=True, capture_output=True)
    return 1 / json.loads(done.stdout)[0]["avg_ts"]


def batch_time(path, rows, prompt, tokens):
    """The seconds to read `rows` prompts of so many tokens, and to add `tokens` to each."""
    threads = len(os.sched_getaffinity(0))
    options = f"-c 2048 -npp {prompt} -ntg {tokens} -npl {rows} -t {threads} --output-format jsonl"
    command = ["llama-batched-bench", "-m", path, *options.split()]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))["t"]


def files(folder, **sizes):
    paths = {kind: folder / f"{kind}.gguf" for kind in ("F32", "Q8_0")}
    write(paths["F32"], **sizes)
    subprocess.run(["llama-quantize", *paths.values(), "Q8_0"], check=True, capture_output=True)
    return paths


def contestants(folder, tokens, **sizes):
    paths = files(folder, **sizes)
    return {f"llama.cpp {kind}": partial(token_time, path, tokens) for kind, path in paths.items()}

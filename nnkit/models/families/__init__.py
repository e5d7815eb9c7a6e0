"""The model families, one to a file. `vit.py` is a plain example.

A family's file has its public builder, and then the `Family` by which its Hugging Face checkpoints
load and save. These files hold what several families share:

| file | holds |
| --- | --- |
| `parts` | pieces of a graph: inputs, transformer blocks and task heads |
| `decoders`, `encoders`, `seq2seq` | the body and the tables of the models like Llama, BERT and BART |
| `family` | `Family`, and the registry `FAMILIES` |
| `config` | reading config.json into a builder's options |
| `links` | the mapping between a checkpoint's tensors and a model's leaves |
| `quirks` | layers that only a few families need |
"""

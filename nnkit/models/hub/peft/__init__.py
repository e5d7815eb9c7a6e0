"""The LoRA adapters of the library peft, in and out.

| file | holds |
| --- | --- |
| `config` | adapter_config.json: which modules are adapted, and with what rank and scale |
| `modules` | the links between peft's modules and a model's leaves, and the layout of an adapter |
| `loading` | reading an adapter's folder, and putting it on a model |
| `saving` | the files of an adapter's folder, from a model |
"""

"""The workloads' sizes and data. Each `with_*` module has a model for each `model` name."""

from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    model: str
    shape: tuple  # of a batch
    classes: int
    vocabulary: int = 0  # 0 where the input is floats
    options: tuple = ()  # the model's arguments
    half: bool = False  # bfloat16 compute and AdamW, in place of float32 and Adam
    without: tuple = ()  # contestants that run only when asked for

    def batch(self):
        rng = np.random.default_rng(0)
        per_token = self.model.startswith("gpt")
        y = rng.integers(
            self.classes, size=self.shape if per_token else self.shape[0], dtype=np.int32
        )
        if self.vocabulary:
            return rng.integers(self.vocabulary, size=self.shape, dtype=np.int32), y
        return rng.standard_normal(self.shape, np.float32), y


def gpt(batch=8, length=256, depth=4, classes=512, without=("nnkit fit", "Keras")):
    return Workload("gpt", (batch, length), classes, 512, (depth, classes), without=without)


WORKLOADS = {
    "mlp": Workload("mlp", (128, 784), 10),
    "convnet": Workload("convnet", (128, 28, 28, 1), 10),
    "mobile": Workload("mobile", (32, 32, 32, 3), 10),
    "lstm": Workload("lstm", (32, 100), 2, 2000),
    "gpt": gpt(without=()),
    "gpt-batch-80": gpt(batch=80),
    "gpt-depth-40": gpt(depth=40),
    "gpt-length-2560": gpt(batch=2, length=2560),
    "gpt-length-256": gpt(batch=2),
    "gpt-depth-48": gpt(depth=48),
    "gpt-classes-50000": gpt(batch=16, classes=50_000),
    "gpt2": Workload("gpt2", (16, 1024), 50257, 50257, half=True),
    "resnet50": Workload("resnet50", (256, 224, 224, 3), 1000, half=True, without=("Flax, cuDNN",)),
}
RESNET_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, first stride
MAIN = list(WORKLOADS)[:5]
GROWTH = {
    "batch": ("gpt", "gpt-batch-80"),
    "depth": ("gpt", "gpt-depth-40"),
    "length": ("gpt-length-256", "gpt-length-2560"),
}

"""The workloads' sizes and data. Each `with_*` module has a model for each `model` name."""

from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    model: str
    shape: tuple  # of a batch
    classes: int
    vocabulary: int = 0  # 0 where the input is floats
    options: tuple = ()  # the model's arguments
    target_axes: int = 1  # how many of the batch's leading axes the targets have
    padded: bool = False  # rows end in zeros, after half their length or more
    half: bool = False  # bfloat16 compute and AdamW, in place of float32 and Adam
    without: tuple = ("Keras",)  # contestants that run only when asked for

    def batch(self):
        rng = np.random.default_rng(0)
        y = rng.integers(self.classes, size=self.shape[: self.target_axes], dtype=np.int32)
        if not self.vocabulary:
            return rng.standard_normal(self.shape, np.float32), y
        ids = rng.integers(1, self.vocabulary, size=self.shape, dtype=np.int32)
        if self.padded:
            rows, length = self.shape
            ids *= np.arange(length) <= rng.integers(length // 2, length, (rows, 1))
        return ids, y


def gpt(batch=8, length=256, depth=4, classes=512, **others):
    return Workload("gpt", (batch, length), classes, 512, (depth, classes), 2, **others)


def bert(shape, vocabulary, depth, width, **others):
    options = (vocabulary, shape[1], depth, width)
    return Workload("bert", shape, 2, vocabulary, options, padded=True, **others)


def without_flax(*fields, **others):
    return Workload(*fields, **others, without=("Keras", "Flax"))


WORKLOADS = {
    "mlp": Workload("mlp", (128, 784), 10, without=()),
    "convnet": Workload("convnet", (128, 28, 28, 1), 10, without=()),
    "mobile": Workload("mobile", (32, 32, 32, 3), 10, without=()),
    "lstm": Workload("lstm", (32, 100), 2, 2000, without=()),
    "gpt": gpt(without=()),
    "resnet": Workload("resnet", (64, 32, 32, 3), 10),
    "unet": Workload("unet", (8, 64, 64, 3), 4, target_axes=3),
    "convnext": Workload("convnext", (16, 64, 64, 3), 10),
    "vit": Workload("vit", (32, 32, 32, 3), 10),
    "bert": bert((16, 128), 8000, depth=4, width=256),
    "recommender": Workload("recommender", (1024, 2), 5, 200_000),
    "lora": Workload("lora", (4, 128), 1000, 1000, target_axes=2),
    "mobilenet": without_flax("mobilenet", (32, 64, 64, 3), 10),
    "seq2seq": without_flax("seq2seq", (16, 64), 4000, 4000, target_axes=2),
    "densenet": without_flax("densenet", (32, 32, 32, 3), 10),
    "vgg": without_flax("vgg", (32, 32, 32, 3), 100),
    "tagger": without_flax("tagger", (32, 60), 17, 5000, target_axes=2),
    "tcn": without_flax("tcn", (16, 1024, 8), 6),
    "mixer": without_flax("mixer", (32, 64, 64, 3), 10),
    "tabular": without_flax("tabular", (512, 100), 7),
    "gpt-batch-80": gpt(batch=80),
    "gpt-depth-40": gpt(depth=40),
    "gpt-length-2560": gpt(batch=2, length=2560),
    "gpt-length-256": gpt(batch=2),
    "gpt-depth-48": gpt(depth=48),
    "gpt-classes-50000": gpt(batch=16, classes=50_000),
    "gpt2": Workload("gpt2", (16, 1024), 50257, 50257, target_axes=2, half=True),
    "bert-base": bert((64, 512), 30522, depth=12, width=768, half=True, without=("Flax, cuDNN",)),
    "resnet50": Workload("resnet50", (256, 224, 224, 3), 1000, half=True, without=("Flax, cuDNN",)),
}
RESNET_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, first stride
SMALL_STAGES = ((32, 1), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1))  # width and stride
MOBILE_STAGES = ((16, 1), (24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1))
SUITE = list(WORKLOADS)[:20]
TUNED = SUITE[:13]
HELD_OUT = SUITE[13:]  # never profiled, and no choice in the code rests on them
GROWTH = {
    "batch": ("gpt", "gpt-batch-80"),
    "depth": ("gpt", "gpt-depth-40"),
    "length": ("gpt-length-256", "gpt-length-2560"),
}

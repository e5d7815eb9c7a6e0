"""The CPU workloads in Keras on JAX, trained by `fit`, which keeps its state on the device."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers as L


def mlp():
    hidden = []
    for _ in range(2):
        hidden += [L.Dense(512, "relu"), L.Dropout(0.2)]
    return keras.Sequential([keras.Input((784,)), *hidden, L.Dense(10)])


def conv(width, size=3):
    return L.Conv2D(width, size, padding="same", activation="relu")


def convnet():
    body = [conv(32), L.MaxPool2D(), conv(64), L.MaxPool2D(), L.Flatten(), L.Dropout(0.5)]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, L.Dense(10)])


def mobile():
    body = [keras.Input((32, 32, 3)), conv(32)]
    for width in (64, 128):
        body += [
            L.DepthwiseConv2D(3, padding="same", activation="relu"),
            conv(width, 1),
            L.MaxPool2D(),
        ]
    return keras.Sequential([*body, L.GlobalAveragePooling2D(), L.Dense(10)])


def lstm():
    return keras.Sequential(
        [keras.Input((100,), dtype="int32"), L.Embedding(2000, 128), L.LSTM(128), L.Dense(2)]
    )


def gpt(depth, classes):
    ids = keras.Input((None,), dtype="int32")
    x = L.Embedding(512, 128)(ids)
    for _ in range(depth):
        h = L.LayerNormalization()(x)
        x += L.Dropout(0.1)(L.MultiHeadAttention(4, 32)(h, h, use_causal_mask=True))
        h = keras.ops.gelu(L.Dense(512)(L.LayerNormalization()(x)), approximate=True)
        x += L.Dropout(0.1)(L.Dense(128)(h))
    return keras.Model(ids, L.Dense(classes)(L.LayerNormalization()(x)))


def compiled(model, **options):
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def contestant(workload):
    model, batch = compiled(globals()[workload.model](*workload.options)), workload.batch()

    def take(steps):
        model.fit((batch for _ in range(steps)), steps_per_epoch=steps, shuffle=False, verbose=0)

    return sum(int(np.prod(weight.shape)) for weight in model.trainable_weights), take

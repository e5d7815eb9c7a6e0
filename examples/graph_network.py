"""A message-passing network reads digits as graphs: inked pixels are nodes, and neighbours share edges.

A batch joins 32 graphs into one, so its nodes, edges and labels all differ in length.
"""

import argparse

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=60)
args = parser.parse_args()

# Each new shape compiles anew, so batches are padded to these sizes. Padding belongs to no graph.
GRAPHS, NODES, EDGES = 32, 1024, 3072


def padded(array, length, value):
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), value)])


def as_batch(images, digits):
    graph, row, column = np.nonzero(images > 3)
    nodes = np.stack([images[graph, row, column] / 16, row / 3.5 - 1, column / 3.5 - 1], axis=1)
    distances = np.abs(row[:, None] - row) + np.abs(column[:, None] - column)
    edges = np.argwhere((graph[:, None] == graph) & (distances == 1))
    inputs = {
        "nodes": padded(nodes, NODES, 0.0),
        "edges": padded(edges, EDGES, NODES - 1),
        "graph": padded(graph, NODES, GRAPHS),
    }
    return inputs, digits


data = load_digits()
starts = range(0, len(data.target) - GRAPHS, GRAPHS)
order = np.random.default_rng(0).permutation(len(data.target))
chosen = [order[start : start + GRAPHS] for start in starts]
batches = [as_batch(data.images[rows], data.target[rows]) for rows in chosen]
train, test = train_test_split(batches, test_size=0.2, random_state=0)


def from_neighbours(values, edges):
    return jax.ops.segment_sum(values[edges[:, 0]], edges[:, 1], len(values))


def mean_by_graph(values, graph):
    sizes = jax.ops.segment_sum(values[:, :1] * 0 + 1, graph, GRAPHS)
    return jax.ops.segment_sum(values, graph, GRAPHS) / sizes


def message_passing(nodes, edges):
    received = nk.fn(from_neighbours)(nodes, edges)
    update = nk.concatenate(nodes, received) >> nk.layer_norm() >> nk.dense(48, activation="relu")
    return nk.add(nodes, update)


nodes = nk.input("nodes", (None, 3)) >> nk.dense(48, activation="relu")
nodes = nk.repeat(3, message_passing)(nodes, nk.input("edges", (None, 2), "int32"))
graphs = nk.fn(mean_by_graph)(nodes, nk.input("graph", (None,), "int32"))
model = graphs >> nk.dense(64, activation="relu") >> nk.dense(10)


def classification(net, batch, key):
    inputs, digits = batch
    logits = net(inputs)
    return nk.losses.cross_entropy(logits, digits), {
        "accuracy": nk.metrics.accuracy(logits, digits)
    }


optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, args.epochs * len(train)))
run = nk.fit(
    model, train, objective=classification, optimizer=optimizer, epochs=args.epochs, progress=False
)
print(
    f"test accuracy: {nk.evaluate(model, run.state, test, objective=classification)['accuracy']:.1%}"
)

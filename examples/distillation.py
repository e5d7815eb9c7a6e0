"""A large network learns digits from 160 labels, and teaches a small one on images without any."""

import argparse

import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
args = parser.parse_args()

data = load_digits()
pixels = data.images[..., None] / 16
x, test_x, y, test_y = train_test_split(pixels, data.target, train_size=1280, random_state=0)
labelled = x[:160], y[:160]

images = nk.input("images", (None, 8, 8, 1))
jitter = nk.random_affine(degrees=10, shift=0.08, zoom=0.1)
stage = nk.conv(32, 3, padding="same") >> nk.batch_norm() >> nk.relu()
large = stage >> stage >> nk.max_pool(2) >> nk.flatten() >> nk.dropout(0.3) >> nk.dense(10)
small = nk.flatten() >> nk.dense(64, activation="relu") >> nk.dense(10)
common = {"optimizer": optax.adam(optax.cosine_decay_schedule(1e-2, args.steps)), "progress": False}


def from_labels(network):
    model = images >> jitter >> network
    run = nk.fit(model, labelled, loss="cross_entropy", epochs=args.steps // 5, **common)
    return model, run.state


def accuracy(model, state):
    return nk.metrics.accuracy(nk.build(model)[1](state, test_x), test_y)


teacher, teacher_state = from_labels(large)

# Both see the same view. The teacher drops nothing, and keeps its weights and its statistics.
view = images >> jitter
both = {
    "teacher": view >> nk.block(large, name="teacher", training=False),
    "student": view >> nk.block(small, name="student"),
}
start = teacher_state.under("teacher").freeze("*")


def imitation(net, batch, key, temperature=4):
    logits = net(batch)
    wanted = jax.nn.softmax(logits["teacher"] / temperature)
    return nk.losses.kl_divergence(logits["student"] / temperature, wanted)


run = nk.fit(both, x, objective=imitation, state=start, epochs=args.steps // 40, **common)
student = nk.extract(both, both["student"])

print(
    f"test accuracy: {accuracy(student, run.state):.1%} for the student, "
    f"{accuracy(teacher, teacher_state):.1%} for the teacher, "
    f"{accuracy(*from_labels(small)):.1%} for the small network from the labels alone"
)

"""A small network learns digits from a large one, and then does better than from the labels."""

import argparse

import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=300)
args = parser.parse_args()

data = load_digits()
x, test_x, y, test_y = train_test_split(
    data.images[..., None] / 16, data.target, train_size=320, stratify=data.target, random_state=0
)
images = nk.input("images", (None, 8, 8, 1))
jitter = nk.random_affine(degrees=10, shift=0.08, zoom=0.1)
stage = nk.conv(32, 3, padding="same") >> nk.batch_norm() >> nk.relu()
large = stage >> stage >> nk.max_pool(2) >> nk.flatten() >> nk.dropout(0.3) >> nk.dense(10)
small = nk.flatten() >> nk.dense(32, activation="relu") >> nk.dense(10)


def fit(model, data, **options):
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 10 * args.epochs))
    return nk.fit(model, data, optimizer=optimizer, epochs=args.epochs, progress=False, **options)


def accuracy(model, state):
    return float(nk.metrics.accuracy(nk.build(model)[1](state, test_x), test_y))


teacher = images >> jitter >> large
teacher_state = fit(teacher, (x, y), loss="cross_entropy").state
alone = images >> jitter >> small
alone_state = fit(alone, (x, y), loss="cross_entropy").state

# Both see the same view. The teacher drops nothing, and keeps its weights and its statistics.
view = images >> jitter
both = {
    "teacher": view >> nk.block(large, name="teacher", training=False),
    "student": view >> nk.block(small, name="student"),
}


def imitation(net, batch, key):
    logits = net(batch[0])
    return nk.losses.kl_divergence(logits["student"] / 4, jax.nn.softmax(logits["teacher"] / 4))


run = fit(
    both,
    (x, y),
    objective=imitation,
    transform=nk.transforms.mixup(10, alpha=1.0),  # the teacher has an answer for any blend
    state=teacher_state.under("teacher").freeze("*"),
)
student = nk.extract(both, both["student"])

print(
    f"test accuracy: student {accuracy(student, run.state):.1%}, teacher "
    f"{accuracy(teacher, teacher_state):.1%}, the student alone {accuracy(alone, alone_state):.1%}"
)

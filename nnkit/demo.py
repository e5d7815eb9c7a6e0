"""`python -m nnkit.demo` trains a classifier on scikit-learn's handwritten digits."""

import numpy as np
import optax

import nnkit as nk
from nnkit.errors import MissingExtraError, import_extra


def classifier() -> nk.Node:
    return (
        nk.input("data", (None, 64))
        >> nk.dense(128)
        >> nk.relu()
        >> nk.dropout(0.2)
        >> nk.dense(10)
        >> nk.softmax()
    )


def digits() -> list[np.ndarray]:
    """Training images, held-out images, and the labels of each."""
    images, labels = import_extra("sklearn.datasets", "demo").load_digits(return_X_y=True)
    split = import_extra("sklearn.model_selection", "demo").train_test_split
    return list(split(images / 16, labels, test_size=0.2, random_state=0, stratify=labels))


def main() -> None:
    try:
        x, x_held, y, y_held = digits()
    except MissingExtraError as error:
        raise SystemExit(str(error)) from None
    model = classifier()
    run = nk.fit(
        model,
        (x, y),
        loss="cross_entropy",
        optimizer=optax.adam(1e-3),
        epochs=20,
        metrics=["accuracy"],
        validation=(x_held, y_held),
    )
    print(f"\nHeld-out accuracy: {run.history['val_accuracy'][-1]:.1%} of {len(y_held)} images\n")
    _, predict = nk.build(model)
    probabilities = np.asarray(predict(run.state, x_held[:5]))
    for row, label in zip(probabilities, y_held[:5], strict=True):
        print(f"predicted {row.argmax()} with probability {row.max():.2f}; the label is {label}")


if __name__ == "__main__":
    main()

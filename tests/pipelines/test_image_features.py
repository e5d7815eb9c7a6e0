"""Image feature extraction gives the outputs of a checkpoint's body."""

import pickle

import numpy as np
import pytest

import nnkit as nk
from tests.support import close, labels, refused


@pytest.mark.sweep
def test_the_features_are_what_the_classifier_reads(pipes):
    extract, classify = pipes["image-feature-extraction"], pipes["image-classification"]
    images = labels(256, 3, 9, 9, 3)
    pooled, head = np.concatenate(extract(images, pool=True)), classify.state.params["classifier"]
    logits = nk.build(classify.model)[1](classify.state, extract.encode(images))
    close(pooled @ np.asarray(head["kernel"]) + np.asarray(head["bias"]), logits)
    hidden = pickle.loads(pickle.dumps(extract))(images[1])
    assert hidden.shape == (1, 5, 8) and hidden.flags.writeable
    close(hidden[0, 0], pooled[1])


def test_a_model_with_a_head(pipes):
    extract, classify = pipes["image-feature-extraction"], pipes["image-classification"]
    with refused("gives a dict with 'hidden', 'pooled'.*also give its labels="):
        extract.replace(model=classify.model, state=classify.state)
    tuned = extract.replace(model=classify.model, state=classify.state, labels=["a", "b"])
    assert tuned.task == "image-classification"

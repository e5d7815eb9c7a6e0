"""The metrics of real-valued predictions, against scikit-learn."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics as reference

import nnkit as nk
from tests.metrics.test_classification import SCORES, YES, measuring, weighted
from tests.metrics.test_metrics import measured
from tests.support import close, normal, swept


def test_errors_over_batches():
    truth = normal(*SCORES.shape, seed=1)
    logs = measured((SCORES, truth), ["mae", "mse"], loss="mse")
    close(logs["mae"], reference.mean_absolute_error(truth, SCORES))
    close(logs["mse"], reference.mean_squared_error(truth, SCORES))


@weighted
@pytest.mark.parametrize(
    "columns", swept([0, slice(1), slice(4)], [slice(1)]), ids=["flat", "column", "table"]
)
def test_errors(columns, weights):
    scores, truth = SCORES[:, columns], YES[:, columns]
    measure = measuring(scores, truth.squeeze(), weights=weights)
    close(measure("mae"), reference.mean_absolute_error(truth, scores, sample_weight=weights))
    close(measure("mse"), reference.mean_squared_error(truth, scores, sample_weight=weights))


@pytest.mark.parametrize("offset", swept([0, 1e6], [1e6]))
def test_r2_and_rmse_about_any_mean(offset):
    targets = np.float32(normal(53, 3) * [1, 4, 0] + offset)
    predictions = targets + normal(53, 3, seed=1) / 2
    weights = np.abs(normal(53)) * (np.arange(53) > 8)
    arrays = targets.astype(float), predictions.astype(float)
    r2 = partial(reference.r2_score, *arrays, sample_weight=weights)
    theirs = {"macro": "uniform_average", "weighted": "variance_weighted", None: "raw_values"}
    metrics = {str(average): partial(nk.metrics.r2, average=average) for average in theirs}
    expected = {str(average): r2(multioutput=name) for average, name in theirs.items()}
    squared = reference.mean_squared_error(*arrays, sample_weight=weights)
    logs = measured((predictions, targets, weights), metrics | {"rmse": "rmse"}, loss="mse")
    close(logs, expected | {"rmse": squared**0.5, "loss": squared})

"""A classifier of a table with categories and missing values, in a scikit-learn pipeline.

Without --csv, it makes up a table of customers, of whom some have left.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import nnkit as nk
from nnkit.sklearn import Classifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--csv", help="a table of your own")
parser.add_argument("--target", default="outcome", help="the column to predict")
args = parser.parse_args()


def customers(count=6000):
    """What a bill does depends on the plan, and a rating is mostly missing where it was low."""
    rng = np.random.default_rng(0)
    plan = rng.choice(["basic", "family", "business"], count)
    bill = rng.normal(60, 20, count)
    months = rng.integers(1, 72, count)
    rating = rng.integers(1, 6, count)
    tolerance = pd.Series(plan).map({"basic": -1, "family": 0, "business": 1})
    risk = tolerance * (60 - bill) / 8 + 2 * np.cos(months * np.pi / 36) + (3 - rating) / 2
    return pd.DataFrame(
        {
            "plan": pd.Series(plan).mask(rng.random(count) < 0.05),
            "region": rng.choice(["north", "east", "south", "west"], count),
            "bill": pd.Series(bill).mask(rng.random(count) < 0.1),
            "months": months,
            "rating": pd.Series(rating).mask(rng.random(count) < 0.6 / rating),
            "outcome": np.where(risk + rng.logistic(size=count) / 2 > 0, "left", "stayed"),
        }
    )


table = pd.read_csv(args.csv) if args.csv else customers()
labels = table.pop(args.target)
train, test, train_labels, test_labels = train_test_split(table, labels, random_state=0)

# A missing number gets the median and a column that marks it. A missing category is one more.
numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
categories = OneHotEncoder(handle_unknown="ignore", max_categories=50, sparse_output=False)
columns = ColumnTransformer(
    [
        ("numbers", numbers, make_column_selector(dtype_include="number")),
        ("categories", categories, make_column_selector(dtype_exclude="number")),
    ]
)


def accuracy(classifier):
    return make_pipeline(columns, classifier).fit(train, train_labels).score(test, test_labels)


body = nk.repeat(2, nk.dense(64, activation="silu") >> nk.dropout(0.1))
network = Classifier(
    body, learning_rate=3e-3, epochs=args.epochs, validation_fraction=0.15, random_state=0
)
print(
    f"test accuracy: {accuracy(network):.1%}, against "
    f"{accuracy(HistGradientBoostingClassifier(random_state=0)):.1%} for boosted trees and "
    f"{accuracy(LogisticRegression()):.1%} for a linear model"
)

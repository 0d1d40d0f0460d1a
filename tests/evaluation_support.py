"""Small tables and helpers for the tests of `evaluate`."""

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkred.evaluation import models
from sparkred.evaluation.sampling import SampledRows

CLASSIFIER_NAMES = ["k-NN", "CART", "naive Bayes", "forest", "boosting", "rules"]


def make_single_signal_table(row_count=240, unlabeled_fraction=0.25):
    """Return a table whose label `y` is "big" where `size` > 0. The other columns are noise of various types.

    The first `unlabeled_fraction` of the rows have no label.
    """
    rng = np.random.default_rng(0)
    size = rng.choice([-1, 1], row_count) * rng.uniform(2, 3, row_count)
    is_unlabeled = np.arange(row_count) < unlabeled_fraction * row_count
    return pa.table(
        {
            "size": size,
            "colour": pa.array(rng.choice(["red", "green", "blue"], row_count), mask=rng.random(row_count) < 0.2),
            "wild": rng.choice([0, 1, 2, 1e300, np.inf, -np.inf, np.nan], row_count),
            "day": pa.array(rng.integers(20_000, 20_030, row_count, np.int32)).cast(pa.date32()),
            "constant": ["same"] * row_count,
            "y": pa.array(np.where(size > 0, "big", "small"), mask=is_unlabeled),
        }
    )


def make_visits_table(row_count=300, person_count=30):
    """Return a DataFrame of seven visits per day, whose label `y` is `x` > 0.

    The column `row` identifies each row for the fixture `recorded_splits`.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(row_count) // 7, "D")
    person = rng.integers(person_count, size=row_count)
    return pd.DataFrame({"row": np.arange(row_count) + 0.5, "x": x, "day": day, "person": person, "y": x > 0})


def make_rare_class_table(row_count=3000):
    """Return a DataFrame whose label `y` is "fraud" in 20% of the rows of `segment` a, and in 1% of the others."""
    rng = np.random.default_rng(0)
    segments = rng.choice(list("abcd"), row_count)
    is_fraud = rng.random(row_count) < np.where(segments == "a", 0.2, 0.01)
    return pd.DataFrame({"segment": segments, "x": rng.normal(size=row_count), "y": np.where(is_fraud, "fraud", "ok")})


def make_sampled_rows(labels, numeric_attributes=(), population_weights=None, **columns):
    """Build `SampledRows` from `columns`, with one group per row. Float `labels` are a regression target."""
    labels = np.array(labels)
    row_count = len(labels)
    unit_weights = np.ones(row_count)
    return SampledRows(
        attribute_names=list(columns),
        numeric_attributes=frozenset(numeric_attributes),
        label_column="y",
        class_names=[] if labels.dtype == float else [str(label) for label in range(labels.max() + 1)],
        values=np.array([list(column) for column in columns.values()], float).reshape(-1, row_count),
        labels=labels,
        group_ids=np.arange(row_count),
        weights=unit_weights,
        population_weights=unit_weights if population_weights is None else population_weights,
    )


def predict_training_labels(rows, columns, classifier_names=CLASSIFIER_NAMES):
    """Fit each classifier on `columns` of `rows`, and return the classes that it predicts for the same rows."""
    return [predictions.labels for predictions in models.fit_predict_models(rows, rows, columns, 0, classifier_names)]


def get_fields_without_timings(result):
    return {name: value for name, value in result.to_dict().items() if name != "seconds"}

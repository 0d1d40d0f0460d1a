"""A pickled scikit-learn estimator contains only versioned data, and behaves like the original."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sparkred import InputError
from sparkred.results.base import Timings
from sparkred.sklearn import ReductSelector, RuleClassifier
from sparkred.sklearn.pickle_format import FORMAT_KEY, PICKLE_FORMAT

METHODS = ["informed", "widar", "neighborhood", "semi-d", "semi-p", "select"]


class RecordingUnpickler(pickle.Unpickler):
    """An unpickler that records the path of every sparkred class that the pickle refers to."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.class_paths = set()

    def find_class(self, module, name):
        if module.startswith("sparkred"):
            self.class_paths.add(f"{module}.{name}")
        return super().find_class(module, name)


def create_batch(seed, row_count=60):
    random = np.random.default_rng(seed)
    features = pd.DataFrame(
        {
            "size": random.uniform(0, 10, row_count),
            "color": pd.Categorical(random.choice(["red", "green", None], row_count)),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 9, row_count), unit="D"),
            "flag": random.integers(0, 2, row_count),
            "empty": None,
        }
    )
    return features, ((features["size"] > 5) ^ (features["day"] > "2024-01-06")).astype(int)


def copy_by_pickle(estimator):
    return pickle.loads(pickle.dumps(estimator))


def assert_same_partial_fit(selector, features, labels, **fit_params):
    restored = copy_by_pickle(selector)
    assert restored.result_ == selector.result_
    expected_result = selector.partial_fit(features, labels, **fit_params).result_
    result = restored.partial_fit(features, labels, **fit_params).result_
    assert replace(result, seconds=Timings()) == replace(expected_result, seconds=Timings())


@pytest.mark.parametrize(
    "estimator", [*map(ReductSelector, METHODS), ReductSelector(incremental=False), RuleClassifier()], ids=repr
)
def test_pickle_refers_to_no_internal_class(estimator):
    unpickler = RecordingUnpickler(pickle.dumps(estimator.fit(*create_batch(0))))
    restored = unpickler.load()
    assert unpickler.class_paths == {f"sparkred.sklearn.{type(estimator).__name__}"}
    assert restored.result_ == estimator.result_
    assert vars(restored).keys() == vars(estimator).keys()


@pytest.mark.parametrize("method", METHODS)
def test_partial_fit_is_unchanged_by_pickling(method):
    selector = ReductSelector(method, keep=["flag"]).fit(*create_batch(0))
    for seed in (1, 2):
        assert_same_partial_fit(selector, *create_batch(seed, row_count=20))


def test_pickle_preserves_weights_groups_and_regression_target():
    features, _ = create_batch(0)
    fit_params = {"sample_weight": np.linspace(1, 2, len(features)), "groups": np.arange(len(features)) // 2}
    selector = ReductSelector("select").fit(features, features["size"] * 1.5, **fit_params)
    assert selector.result_.measured
    assert_same_partial_fit(selector, features, features["size"] * 1.4, **fit_params)


@pytest.mark.parametrize("dtype", ["int64", "Int64", "category", object, str])
def test_pickle_preserves_labels_when_minus_one_changes_meaning(dtype):
    features, labels = create_batch(0)
    selector = ReductSelector("widar").fit(features, (2 * labels - 1).astype(dtype))
    assert_same_partial_fit(selector, features, (labels + 1).astype(dtype))
    assert selector.result_.labelled_rows < selector.result_.rows


def test_pickle_does_not_enable_sentinel_check_in_automatic_refit():
    selector = ReductSelector("widar").fit(*create_batch(0))
    features, labels = create_batch(1)
    features.loc[:4, "size"] = 99999
    features.loc[0, "flag"] = 2  # a third value makes the column numeric, which triggers the refit
    assert_same_partial_fit(selector, features, labels)


def test_pickle_preserves_parameters_of_unfitted_estimator():
    selector = ReductSelector("select", top=2, keep=["size"])
    assert vars(copy_by_pickle(selector)) == vars(selector)


def test_newer_pickle_format_is_rejected():
    state = ReductSelector().__getstate__() | {FORMAT_KEY: PICKLE_FORMAT + 1}
    with pytest.raises(InputError, match="Upgrade sparkred"):
        ReductSelector().__setstate__(state)

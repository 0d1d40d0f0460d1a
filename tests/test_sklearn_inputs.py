"""Test that the scikit-learn estimators give each value of `X` and `y` the meaning that the caller intended."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import config_context
from sklearn.pipeline import make_pipeline

from sparkred import InputError
from sparkred.sklearn import ReductSelector, RuleClassifier

ESTIMATOR_CLASSES = [ReductSelector, RuleClassifier]


@pytest.fixture
def graded_rows():
    """Return `(features, labels)`, where the column `grade` determines the labels."""
    generator = np.random.default_rng(0)
    features = pd.DataFrame({"grade": generator.choice(["a", "é"], 60), "noise": generator.integers(2, size=60)})
    return features, (features["grade"] == "a").astype(int)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_estimators_decode_columns_of_bytes(graded_rows, dtype):
    features, labels = graded_rows
    byte_features = features.assign(grade=features["grade"].str.encode("utf-8").astype(dtype))

    assert ReductSelector().fit(byte_features, labels.astype(str).str.encode("utf-8")).selected_ == ["grade"]
    classifier = RuleClassifier().fit(byte_features, labels)
    assert classifier.score(byte_features, labels) == classifier.score(features, labels) == 1


def test_selector_excludes_bytes_that_are_not_text(graded_rows):
    features, labels = graded_rows
    selector = ReductSelector().fit(features.assign(image=[b"\xff\xd8", b"\xff\xd9"] * 30), labels)
    assert list(selector.result_.left_out) == ["image"]


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_fit_rejects_labels_with_index_in_another_order(graded_rows, estimator_class):
    features, labels = graded_rows
    shuffled_labels = labels.sample(frac=1, random_state=0)

    with pytest.raises(InputError, match=r"y\.loc\[X\.index\]"):
        estimator_class().fit(features, shuffled_labels)
    assert estimator_class().fit(features, shuffled_labels.loc[features.index]).result_.chosen == ["grade"]
    assert estimator_class().fit(features, labels.set_axis(labels.index + 100)).result_.chosen == ["grade"]


def test_fit_rejects_weights_with_index_in_another_order(graded_rows):
    features, labels = graded_rows
    weights = pd.Series(1.0, features.index[::-1])
    with pytest.raises(InputError, match="sample_weight"):
        ReductSelector("select").fit(features, labels, sample_weight=weights)


def test_estimators_keep_large_integers_of_arrow_table_exact():
    labels = [0, 1] * 20
    table = pa.table({"account": [2**60 + label for label in labels], "rate": [0.5] * 40})

    selector = ReductSelector().fit(table, labels)

    assert selector.selected_ == ["account"]
    assert selector.transform(table)[:, 0].tolist() == table["account"].to_pylist()
    assert RuleClassifier().fit(table, pa.array(labels)).predict(table).tolist() == labels


def test_classifier_matches_other_spellings_of_fitted_categories():
    features = pd.DataFrame({"member": ["Yes", "No"] * 20, "code": "x"})
    classifier = RuleClassifier().fit(features, [1, 0] * 20)

    for spellings in (["yes", " NO"], [True, False]):
        assert classifier.predict(pd.DataFrame({"member": spellings, "code": "x"})).tolist() == [1, 0]


def test_partial_fit_matches_other_spellings_of_earlier_categories():
    selector = ReductSelector("widar")
    selector.partial_fit(pd.DataFrame({"member": ["Yes", "No"], "plan": ["Basic", "Basic"]}), ["Stay", "Leave"])
    selector.partial_fit(pd.DataFrame({"member": [True, False], "plan": ["basic ", "BASIC"]}), ["stay", "leave"])

    assert selector.result_.classes == {"Stay": 2, "Leave": 2}
    assert selector.result_.dropped["plan"].kind == "constant"
    assert selector.result_.conflicting_pairs == 0


def test_partial_fit_rejects_ambiguous_code_unless_case_is_set():
    first_batch = pd.DataFrame({"genotype": ["Aa", "Bb"]})
    second_batch = pd.DataFrame({"genotype": ["aa"]})

    with pytest.raises(InputError, match="case="):
        ReductSelector("widar").partial_fit(first_batch, [0, 1]).partial_fit(second_batch, [1])
    selector = ReductSelector("widar", case="keep").partial_fit(first_batch, [0, 1]).partial_fit(second_batch, [1])
    assert selector.result_.conflicting_pairs == 0


@pytest.fixture
def risky_segment():
    """Return `(features, labels)`, where 30% of the segment `risky` and 2% of the other rows have the class 1."""
    features = pd.DataFrame({"segment": ["risky"] * 200 + ["safe"] * 800})
    return features, np.array([1] * 60 + [0] * 140 + [1] * 16 + [0] * 784)


@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 10}])
def test_classifier_predicts_class_of_least_cost_with_unweighted_probabilities(risky_segment, class_weight):
    classifier = RuleClassifier(class_weight=class_weight).fit(*risky_segment)
    segments = pd.DataFrame({"segment": ["risky", "safe"]})

    assert classifier.predict(segments).tolist() == [1, 0]
    assert classifier.predict_proba(segments)[:, 1] == pytest.approx([0.3, 0.02])


def test_classifier_receives_sample_weight_through_metadata_routing(risky_segment):
    features, labels = risky_segment
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(RuleClassifier(class_weight={0: 1}).set_fit_request(sample_weight=True))
        weighted_classes = pipeline.fit(features, labels, sample_weight=1 + 9 * labels).predict(features)
        unweighted_classes = pipeline.fit(features, labels).predict(features)

    assert weighted_classes.tolist() == [1] * 200 + [0] * 800
    assert not unweighted_classes.any()


def test_classifier_reads_later_strings_with_fitted_number_format_and_unit():
    features = pd.DataFrame({"weight": [f"{index // 10},{index % 10} kg" for index in range(40)]})
    classifier = pickle.loads(pickle.dumps(RuleClassifier().fit(features, [0] * 20 + [1] * 20)))

    assert classifier.predict(pd.DataFrame({"weight": ["1,250 kg", "3,125 kg"]})).tolist() == [0, 1]
    with pytest.raises(InputError, match="500 g"):
        classifier.predict(pd.DataFrame({"weight": ["500 g"]}))


def test_partial_fit_reads_later_strings_with_first_number_format_and_unit():
    first_batch = pd.DataFrame({"weight": [f"{index // 10},{index % 10} kg" for index in range(40)]})
    selector = pickle.loads(pickle.dumps(ReductSelector("widar").partial_fit(first_batch, [0] * 20 + [1] * 20)))

    with pytest.raises(InputError, match="500 g"):
        selector.partial_fit(pd.DataFrame({"weight": ["500 g"]}), [0])
    selector.partial_fit(pd.DataFrame({"weight": ["1,250 kg"]}), [0])
    assert selector._partial_fit_state.training_table.columns["weight"][-1].as_py() == 1.25

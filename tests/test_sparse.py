"""Sparse matrices give the answers of their dense equivalents, in the functions and in scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sparkred
from sparkred import InputError
from sparkred.engine.local import ThreadEngine
from sparkred.io import dataset as dataset_module
from sparkred.io.dataset import collect_table
from sparkred.io.formats.dataframes import open_in_memory_data
from sparkred.preprocessing import limits
from sparkred.sklearn import ReductSelector, RuleClassifier


def make_dense_rows(seed, dtype=np.float64, row_count=120):
    """Return mostly zero features, of which floats have some NaN, and a label that the first two determine."""
    rng = np.random.default_rng(seed)
    features = (rng.integers(-3, 9, (row_count, 7)) * (rng.random((row_count, 7)) < 0.3)).astype(dtype)
    labels = (features[:, 0] != 0) | (features[:, 1] != 0)
    if features.dtype.kind == "f":
        features[rng.random(features.shape) < 0.03] = np.nan
    return features, labels.astype(int)


def read_rows(data):
    with ThreadEngine(threads=1) as engine:
        dataset = open_in_memory_data(data, engine)
        return collect_table(dataset, dataset.schema.names)


def strip_timings(result):
    return {name: value for name, value in result.to_dict().items() if name != "seconds"}


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(dataset_module, "MAX_ROWS_PER_PARTITION", 50)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("container", [sparse.coo_array, sparse.coo_matrix])
def test_read_sparse_format_returns_dense_values(container, sparse_format):
    for dtype in (np.float64, np.float32, np.int8, np.uint64, bool):
        features, _ = make_dense_rows(0, dtype, row_count=60)
        assert read_rows(container(features).asformat(sparse_format)) == read_rows(features)


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_array])
def test_read_noncanonical_matrix_sums_duplicates_and_leaves_input_unchanged(container):
    arrays = ([4.0, 1.0, 2.0, 0.0, np.nan, 5.0, -5.0], [2, 0, 2, 1, 0, 2, 2], [0, 3, 5, 7])
    matrix = container(arrays, shape=(3, 3))
    expected = np.array([[1, 0, 6], [np.nan, 0, 0], [0, 0, 0]])
    assert read_rows(matrix) == read_rows(expected if container is sparse.csr_array else expected.T)
    np.testing.assert_equal((matrix.data, matrix.indices, matrix.indptr), arrays)


def test_read_dictionary_names_matrix_columns_by_prefix_or_tuple():
    matrix = sparse.eye_array(2)
    table = read_rows({"word": matrix, ("left", "right"): 2 * matrix, "y": ["p", "q"]})
    assert table.to_pydict() == {"word1": [1, 0], "word2": [0, 1], "left": [2, 0], "right": [0, 2], "y": ["p", "q"]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (sparse.coo_array(np.ones(3)), "must be 2-D"),
        (sparse.csr_array((2, 2**20)), "1,048,576 columns, and the limit is"),
        (sparse.eye_array(2, dtype=complex), "complex128"),
        ({("a",): sparse.eye_array(2)}, "2 columns, but its key has 1"),
        ({"a": sparse.eye_array(2), "y": [1, 2, 3]}, "same length"),
    ],
)
def test_read_invalid_matrix_raises_input_error(data, message):
    with pytest.raises(InputError, match=message):
        read_rows(data)


@pytest.mark.parametrize(
    ("values", "fill_value"),
    [([0, 2, 0], 0), ([1.5, np.nan, 1.5], 1.5), ([np.nan, 0, 2], np.nan), ([True, False], False)],
)
def test_read_pandas_sparse_column_uses_its_fill_value(values, fill_value):
    frame = pd.DataFrame({"a": pd.arrays.SparseArray(values, fill_value=fill_value)})
    assert read_rows(frame) == read_rows(pd.DataFrame({"a": values}))


@pytest.mark.parametrize(("seed", "dtype"), [(0, np.float32), (1, bool)])
@pytest.mark.parametrize("command", [sparkred.select, sparkred.reduce, sparkred.reducts, sparkred.rules])
def test_command_on_sparse_matrix_matches_dense_array(command, seed, dtype):
    features, labels = make_dense_rows(seed, dtype)
    rows = np.column_stack([features, labels.astype(dtype)])
    expected = command(rows, label="last", threads=1)
    assert strip_timings(command(sparse.csr_array(rows), label="last", threads=1)) == strip_timings(expected)


def test_select_applies_missing_option_to_sparse_columns():
    features, labels = make_dense_rows(0)
    rows = np.column_stack([features, labels])
    expected = sparkred.select(rows, label="last", missing=["-3"], threads=1)
    result = sparkred.select(sparse.csr_array(rows), label="last", missing=["-3"], threads=1)
    assert strip_timings(result) == strip_timings(expected)


def test_predict_on_sparse_matrix_returns_only_outcome_columns():
    features, labels = make_dense_rows(0)
    result = sparkred.rules({"c": sparse.csr_array(features), "y": labels}, label="y", threads=1)
    expected = sparkred.predict(features, result).select(["prediction", "rule", "confidence", "probability"])
    assert sparkred.predict(sparse.csr_array(features), result) == expected


@pytest.mark.parametrize("method", ["select", "widar"])
def test_partial_fit_on_sparse_and_dense_batches_matches_dense_batches(method):
    expected = ReductSelector(method, threads=1)
    selector = ReductSelector(method, threads=1)
    for seed, (container, dtype) in enumerate([(sparse.csr_array, int), (np.array, int), (sparse.coo_matrix, float)]):
        features, labels = make_dense_rows(seed, dtype)
        expected.partial_fit(features, labels)
        selector = pickle.loads(pickle.dumps(selector.partial_fit(container(features), labels)))
        assert selector.selected_ == expected.selected_
        assert selector.result_.attributes == expected.result_.attributes
    transformed = selector.transform(sparse.csc_array(features))
    np.testing.assert_array_equal(transformed.toarray(), expected.transform(features))


def test_rule_classifier_on_sparse_matrix_matches_dense_array():
    features, labels = make_dense_rows(0)
    expected = RuleClassifier(threads=1).fit(features, labels).predict_proba(features)
    matrix = sparse.csr_array(features)
    np.testing.assert_array_equal(RuleClassifier(threads=1).fit(matrix, labels).predict_proba(matrix), expected)


def test_select_rejects_label_array_and_names_dict_form():
    features, labels = make_dense_rows(0)
    with pytest.raises(InputError, match=r"pass the table \{'x': X, 'y': y\} and label='y'"):
        sparkred.select(sparse.csr_array(features), label=labels)


@pytest.mark.spark
@pytest.mark.long
def test_select_on_spark_screens_sparse_matrix_as_in_process(spark, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 100)
    features, labels = make_dense_rows(0)
    data = {"c": sparse.csr_array(features), "noise": sparse.random_array((120, 200), density=0.1, rng=0), "y": labels}
    expected = sparkred.select(data, label="y", top=2, threads=1)
    assert strip_timings(sparkred.select(data, label="y", top=2, spark=spark)) == strip_timings(expected)

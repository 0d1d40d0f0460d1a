"""Saved results, pyspark.ml models and scikit-learn pickles that release 0.2.0 wrote still open and behave the same."""

import copy
import io
import json
import pickle

import duckdb
import numpy as np
import pandas as pd
import pytest
from table_support import PROJECT_ROOT

import sparkred
from sparkred.results.deserialization import deserialize_result
from sparkred.results.evaluate import EvaluateResult
from sparkred.results.reduce import ReduceResult
from sparkred.results.reducts import ReductsResult
from sparkred.results.rules import RulesResult
from sparkred.results.select import SelectResult
from sparkred.results.tables import DiscretizeResult
from sparkred.results.versions import UpdateResult
from sparkred.sklearn import migrate_pickle

FIXTURE_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures" / "release-0.2.0"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
PICKLE_PATHS = sorted((FIXTURE_DIRECTORY / "pickles").iterdir())
NEW_BATCH_PATH = FIXTURE_DIRECTORY / "batch-2.csv"
RESULT_CLASSES = {
    "reduce": ReduceResult,
    "select": SelectResult,
    "rules": RulesResult,
    "reducts": ReductsResult,
    "discretize": DiscretizeResult,
    "evaluate": EvaluateResult,
    "update": UpdateResult,
}
# The result fields that contain neither prose nor timings.
NUMERIC_FIELDS = ["reduct", "selected", "rows", "classes", "attributes", "delta", "pairs", "kinds", "positive_rows"]


def get_result_path(command_name):
    return FIXTURE_DIRECTORY / "results" / f"{command_name}.json"


def drop_removed_fields(saved_fields):
    """Return `saved_fields` without the fields that results no longer have."""
    fields = copy.deepcopy(saved_fields)
    fields.pop("drift", None)
    for score in fields.get("scores", []):
        del score["difference"], score["standard_error"]
    return fields


def drop_added_fields(value, saved_value):
    """Return `value` without the fields, at any depth, that `saved_value` does not have."""
    if isinstance(saved_value, dict):
        return {name: drop_added_fields(value[name], saved_item) for name, saved_item in saved_value.items()}
    if isinstance(saved_value, list):
        return [drop_added_fields(item, saved_item) for item, saved_item in zip(value, saved_value, strict=True)]
    return value


def read_new_batch():
    table = pd.read_csv(NEW_BATCH_PATH)
    return table.drop(columns=["id", "label"]), table["label"]


@pytest.mark.parametrize("command_name", RESULT_CLASSES)
def test_saved_result_deserializes_with_its_values(command_name):
    saved_fields = json.loads(get_result_path(command_name).read_text())
    result = deserialize_result(RESULT_CLASSES[command_name], saved_fields)

    expected_fields = drop_removed_fields(saved_fields)
    assert drop_added_fields(result.to_dict(), expected_fields) == expected_fields
    assert repr(result)


@pytest.mark.parametrize("command_name", EXPECTED["results"]["apply"])
def test_apply_with_saved_result_returns_same_table(command_name):
    table = sparkred.apply(NEW_BATCH_PATH, get_result_path(command_name))
    assert table.to_pydict() == EXPECTED["results"]["apply"][command_name]


def test_saved_rules_yield_same_predictions_and_sql():
    predictions = sparkred.predict(NEW_BATCH_PATH, get_result_path("rules"))["prediction"]
    assert predictions.to_pylist() == EXPECTED["results"]["predict"]
    query = f"SELECT {sparkred.sql(get_result_path('rules'), dialect='duckdb')} FROM read_csv(?)"
    assert duckdb.execute(query, [str(NEW_BATCH_PATH)]).fetchall() == [(value,) for value in predictions.to_pylist()]


@pytest.mark.parametrize("command_name", ["reduce", "select", "rules"])
def test_report_renders_saved_result_with_saved_evaluation(command_name, tmp_path):
    output_path = tmp_path / "report.html"
    sparkred.report(get_result_path(command_name), output_path, evaluation=get_result_path("evaluate"))
    assert "were held out in turn" in output_path.read_text()


@pytest.mark.filterwarnings("ignore:No features were selected")  # the selector that has seen only one class
@pytest.mark.parametrize("pickle_again", [False, True], ids=["migrated", "pickled-again"])
@pytest.mark.parametrize("path", PICKLE_PATHS, ids=lambda path: path.name)
def test_migrate_pickle_preserves_estimator_behavior(path, pickle_again):
    expected = EXPECTED["pickles"][path.stem]
    features, labels = read_new_batch()
    estimator = migrate_pickle(path)
    if pickle_again:
        estimator = pickle.loads(pickle.dumps(estimator))

    if "result" in expected:
        fields = estimator.result_.to_dict()
        assert drop_added_fields(fields, expected["result"]) == expected["result"]
    if "predict" in expected:
        assert estimator.predict(features).tolist() == expected["predict"]
        assert estimator.predict_proba(features).tolist() == expected["predict_proba"]
    if "transform" in expected:
        transformed = pd.DataFrame(estimator.transform(features))
        pd.testing.assert_frame_equal(transformed, pd.DataFrame(np.asarray(features[expected["transform"]])))
    assert hasattr(estimator, "partial_fit") == ("partial_fit" in expected)
    if "partial_fit" in expected:
        fields = estimator.partial_fit(features, labels).result_.to_dict()
        for name in NUMERIC_FIELDS:
            assert fields.get(name) == expected["partial_fit"].get(name), name


def test_migrate_pickle_reads_file_object_and_current_format():
    legacy_bytes = (FIXTURE_DIRECTORY / "pickles" / "informed-fit.pickle").read_bytes()
    selector = migrate_pickle(io.BytesIO(legacy_bytes))
    assert migrate_pickle(io.BytesIO(pickle.dumps(selector))).result_ == selector.result_


@pytest.mark.spark
def test_saved_spark_stages_load_and_yield_same_output(spark):
    from pyspark.ml import Pipeline, PipelineModel

    from sparkred.ml import ReductSelector, ReductSelectorModel

    directory = FIXTURE_DIRECTORY / "spark"
    frame = spark.read.csv(str(FIXTURE_DIRECTORY / "batch-0.csv"), header=True, inferSchema=True)
    selector = ReductSelector.load(str(directory / "selector"))
    for model in (ReductSelectorModel.load(str(directory / "model")), selector.fit(frame)):
        assert model.transform(frame).columns == EXPECTED["spark"]["columns"]

    pipeline = Pipeline.load(str(directory / "pipeline"))
    for pipeline_model in (PipelineModel.load(str(directory / "pipeline-model")), pipeline.fit(frame)):
        rows = pipeline_model.transform(frame).dropna().collect()
        assert [row.features.toArray().tolist() for row in rows] == EXPECTED["spark"]["vectors"]

"""The pyspark.ml estimator `ReductSelector` and its model."""

import math

import pytest
import reference
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import StringIndexer
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from table_support import make_random_rows

from sparkred import InputError
from sparkred.ml import ReductSelector, ReductSelectorModel

pytestmark = pytest.mark.spark

SPECIAL_COLUMN_NAMES = ["a.b", "back`tick", "two words", "颜色"]


@pytest.fixture(scope="module")
def xor_frame(spark):
    """Return a DataFrame with `SPECIAL_COLUMN_NAMES`, whose label is the XOR of the first two of them."""
    rows = []
    for index in range(48):
        first_bit = index % 2
        second_bit = index // 2 % 2
        nullable_value = None if index % 7 == 0 else 1.5
        color = "红绿"[index // 4 % 2]
        rows.append((f"row{index}", first_bit, second_bit, nullable_value, color, float(first_bit ^ second_bit)))
    return spark.createDataFrame(rows, ["id", *SPECIAL_COLUMN_NAMES, "label"]).coalesce(1)


@pytest.mark.parametrize("method", ["neighborhood", "semi-d"])
def test_fit_matches_reference_reduct(spark, method):
    rows = make_random_rows(3, rows=30, columns=5, classes=2, unlabelled=0.3)
    frame = spark.createDataFrame([tuple(row.values()) for row in rows], list(rows[0])).coalesce(1)
    model = ReductSelector(labelCol="class", ignore=["id"], method=method, delta=0.05).fit(frame)
    assert model.selected == model.result.reduct == reference.find_reduct(rows, method=method, delta=0.05)[0]
    assert set(model.transform(frame).columns) == {"id", "class", *model.selected}


def test_pipeline_survives_save_and_load_without_changing_session(spark, xor_frame, tmp_path):
    initial_settings = spark.sql("SET").collect()
    pipeline_path = str(tmp_path / "pipeline")
    model_path = str(tmp_path / "model")
    indexer = StringIndexer(inputCol="颜色", outputCol="颜色 index")
    input_columns = [*SPECIAL_COLUMN_NAMES[:3], "*index"]
    selector = ReductSelector(inputCols=input_columns, categorical=["颜色 index"], outputCol="features")
    Pipeline(stages=[indexer, selector]).save(pipeline_path)
    Pipeline.load(pipeline_path).fit(xor_frame.where("id != 'row0'")).save(model_path)
    model = PipelineModel.load(model_path)
    transformed = model.transform(xor_frame)
    selected_columns = model.stages[1].selected
    assert sorted(selected_columns) == SPECIAL_COLUMN_NAMES[:2]
    assert transformed.columns == ["id", *SPECIAL_COLUMN_NAMES[:2], "颜色", "label", "features"]
    vector_attributes = transformed.schema["features"].metadata["ml_attr"]["attrs"]["numeric"]
    assert [attribute["name"] for attribute in vector_attributes] == selected_columns
    assert all(sum(row.features.toArray()) % 2 == row.label for row in transformed.collect())
    assert spark.sql("SET").collect() == initial_settings
    assert not xor_frame.is_cached


def test_model_without_output_column_survives_save_and_load(xor_frame, tmp_path):
    model_path = tmp_path / "model"
    model = ReductSelector(inputCols=SPECIAL_COLUMN_NAMES).fit(xor_frame)
    model.save(str(model_path))
    metadata_text = next((model_path / "metadata").glob("part-*")).read_text()
    assert '"outputCol":null' in metadata_text  # as release 0.1.0 saved it
    loaded_model = ReductSelectorModel.load(str(model_path))
    assert loaded_model.transform(xor_frame).columns == model.transform(xor_frame).columns


def test_fit_applies_parameter_map_without_modifying_estimator(xor_frame):
    selector = ReductSelector(method="select", keep=["颜色"])
    [parameter_map] = ParamGridBuilder().addGrid(selector.top, [3]).build()
    selected_columns = selector.fit(xor_frame, parameter_map).selected
    assert (selected_columns[0], len(selected_columns)) == ("颜色", 3)
    assert not selector.isSet(selector.top)


def test_fit_unlabeled_ignores_label_and_drops_uninformative_column(xor_frame):
    model = ReductSelector(unlabelled=True, inputCols=SPECIAL_COLUMN_NAMES).fit(xor_frame)
    assert model.transform(xor_frame).columns == ["id", "a.b", "back`tick", "颜色", "label"]


def test_transform_writes_null_as_nan_in_output_vector(xor_frame):
    model = ReductSelectorModel(selectedCols=["two words", "a.b"], droppedCols=[]).setOutputCol("x.y")
    first_vector, second_vector = (row["x.y"].toArray().tolist() for row in model.transform(xor_frame).head(2))
    assert math.isnan(first_vector[0])
    assert second_vector == [1.5, 1]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"labelCol": "lable"}, "labelCol names 'lable'.*'label'"),
        ({"inputCols": ["c.d"]}, "inputCols names 'c.d'"),
        ({"top": 2}, "`top` does not apply to method='informed'"),
        ({"method": "pca"}, "method must be one of informed, .*select"),
        ({"featuresCol": "x"}, "no parameter 'featuresCol'"),
    ],
)
def test_selector_rejects_invalid_parameters(xor_frame, parameters, message):
    with pytest.raises(InputError, match=message):
        ReductSelector(**parameters).fit(xor_frame)


@pytest.mark.parametrize(
    ("selected_columns", "output_column", "message"),
    [
        (["gone"], None, "lacks the selected columns 'gone'"),
        (["颜色"], "v", "StringIndexer"),
        (["a.b"], "id", "already"),
    ],
)
def test_transform_rejects_incompatible_dataframe(xor_frame, selected_columns, output_column, message):
    with pytest.raises(InputError, match=message):
        ReductSelectorModel(selectedCols=selected_columns, droppedCols=[], outputCol=output_column).transform(xor_frame)


def test_select_uses_weight_and_group_columns_and_transform_keeps_them(spark):
    """The label equals `u` in 80 rows of weight 1, and `v` in 40 rows of weight 9."""
    rows = []
    for index in range(120):
        u = index % 2
        v = index // 2 % 2
        weight = 1 if index < 80 else 9
        label = u if index < 80 else v
        rows.append((u, v, index // 3, weight, label))
    frame = spark.createDataFrame(rows, ["u", "v", "who", "w", "label"]).coalesce(1)
    model = ReductSelector(method="select", top=1, groupCol="who", weightCol="w").fit(frame)
    assert model.transform(frame).columns == ["v", "who", "w", "label"]


@pytest.mark.long
@pytest.mark.parametrize("input_columns", [None, ["*"]])
def test_fit_under_cross_validator_excludes_its_random_column(xor_frame, input_columns):
    selector = ReductSelector(method="widar", inputCols=input_columns, ignore=["id"])
    validator = CrossValidator(numFolds=2, seed=1)
    training_fold, _ = validator._kFold(xor_frame)[0]
    assert len(training_fold.columns) == len(xor_frame.columns) + 1

    model = selector.fit(training_fold)

    assert {attribute.name for attribute in model.result.attributes} <= set(xor_frame.columns)

"""A pyspark.ml Estimator and Model that select named columns of a DataFrame."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, fields
from itertools import chain
from typing import Any, Self, override

from pyspark.ml import Estimator, Model
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame, types

import sparkred
from sparkred.api.adapters import ADAPTER_METHODS, build_method_options, read_adapter_costs
from sparkred.engine.factory import use_hadoop_settings
from sparkred.errors import InputError, format_values
from sparkred.io.column_names import find_column, find_columns
from sparkred.model.costs import match_costs
from sparkred.options.base import get_option_type
from sparkred.options.keywords import convert_flags_to_keywords, convert_messages_for_caller
from sparkred.options.methods import SELECT_METHOD
from sparkred.options.model import ReduceOptions, SelectOptions
from sparkred.options.runtime import RuntimeOptions


def _convert_costs(costs: Any) -> Any:
    """Convert `costs`, a path or a mapping, to JSON types, which a saved stage requires."""
    if isinstance(costs, str | os.PathLike):
        return os.fspath(costs)
    if not isinstance(costs, Mapping):
        raise TypeError(f"costs must be a path or a dict, got a {type(costs).__name__}.")
    return json.loads(json.dumps(dict(costs), default=float))


TYPE_CONVERTERS: dict[type, Callable[[Any], Any]] = {
    str: TypeConverters.toString,
    int: TypeConverters.toInt,
    float: TypeConverters.toFloat,
    bool: TypeConverters.toBoolean,
    tuple: TypeConverters.toListString,
    dict: _convert_costs,
}
# pyspark.ml.tuning splits the rows by a column of random numbers, and leaves that column in the training rows.
SPLIT_COLUMN_PATTERN = re.compile(r"(CrossValidator|TrainValidationSplit)_\w+_rand$")
OPTION_FIELDS = {
    field.name: field for group in (ReduceOptions, SelectOptions, RuntimeOptions) for field in fields(group)
}


def _create_param(name: str, description: str, value_type: type) -> Param:
    """Create a `Param` whose values are converted to `value_type`."""

    def convert_value(value: Any) -> Any:
        # None is saved as null, and Spark's converters would reject it when the stage is loaded.
        return None if value is None else TYPE_CONVERTERS[value_type](value)

    return Param(Params._dummy(), name, description, convert_value)


def _create_option_param(name: str) -> Param:
    """Create a `Param` with the help text and type of the sparkred option `name`."""
    option_field = OPTION_FIELDS[name]
    return _create_param(
        name, convert_flags_to_keywords(option_field.metadata["help"]), get_option_type(option_field) or str
    )


def _rename_columns_by_index(frame: DataFrame) -> tuple[DataFrame, dict[str, str]]:
    """Rename the columns of `frame` to c0, c1, ..., because Spark misparses names that contain dots or backticks.

    Returns:
        The renamed DataFrame, and the new name of each original column.
    """
    aliases = {name: f"c{index}" for index, name in enumerate(frame.columns)}
    if len(aliases) < len(frame.columns):
        duplicate_names = [name for name in aliases if frame.columns.count(name) > 1]
        raise InputError(
            f"The DataFrame has more than one column named {format_values(duplicate_names)}. "
            "Rename or drop the duplicates."
        )
    return frame.toDF(*aliases.values()), aliases


def _select_columns(frame: DataFrame, columns: Sequence[str]) -> DataFrame:
    """Select `columns` from `frame` by their literal names, which may contain dots and backticks."""
    renamed_frame, aliases = _rename_columns_by_index(frame)
    return renamed_frame.select(*(aliases[name] for name in columns)).toDF(*columns)


class _SelectorParams(Params, DefaultParamsReadable, DefaultParamsWritable):
    """The parameters and persistence that the estimator and its model share."""

    outputCol = _create_param("outputCol", "if set, the name of a new vector column of the selected columns", str)

    def setParams(self, **params: Any) -> Self:
        """Set the parameters in `params`, and return this instance.

        Raises:
            InputError: If a keyword is not the name of a parameter.
        """
        unknown_names = [name for name in params if not self.hasParam(name)]
        if unknown_names:
            raise InputError(
                f"{type(self).__name__} has no parameter {format_values(unknown_names)}. "
                "Call explainParams() to list its parameters."
            )
        return self._set(**params)

    def setOutputCol(self, value: str) -> Self:
        """Set `outputCol` to `value`, and return this instance."""
        return self.setParams(outputCol=value)

    def getOutputCol(self) -> str | None:
        """Return `outputCol`, or None if it is not set."""
        return self._get_param_or_none("outputCol")

    def _get_param_or_none(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None


class ReductSelectorModel(Model, _SelectorParams):
    """A fitted `ReductSelector`, which drops the attributes that were not selected.

    The label and all other columns pass through.

    Args:
        **params: Values for the parameters below.

    Attributes:
        selectedCols: The parameter with the selected columns, in the order selected.
        droppedCols: The parameter with the attributes that were not selected.
        totalCost: The parameter with the value of `cost`.
        outputCol: The parameter with the name of the vector column to add, if any.
        result: The result of `sparkred.reduce` or `sparkred.select`. It contains values of the training rows, so it
            is not saved, and is None in a loaded model.
    """

    selectedCols = _create_param("selectedCols", "the selected columns, in the order selected", tuple)
    droppedCols = _create_param("droppedCols", "the attributes that were not selected", tuple)
    totalCost = _create_param("totalCost", "the total cost of the selected columns", float)

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self.setParams(**params)
        self.result: Any = None

    @property
    def selected(self) -> list[str]:
        """The names of the selected columns, in the order selected."""
        return list(self.getOrDefault(self.selectedCols))

    @property
    def cost(self) -> float | None:
        """The total cost of the selected columns, with each group paid once. It is None without `costs`."""
        return self._get_param_or_none("totalCost")

    @override
    @convert_messages_for_caller()
    def _transform(self, dataset: DataFrame) -> DataFrame:
        missing_columns = [name for name in self.selected if name not in dataset.columns]
        if missing_columns:
            raise InputError(
                f"The DataFrame lacks the selected columns {format_values(missing_columns)}. Add them, or fit again."
            )
        dropped_columns = set(self.getOrDefault(self.droppedCols))
        frame = _select_columns(dataset, [name for name in dataset.columns if name not in dropped_columns])
        output_column = self.getOutputCol()
        return self._append_vector_column(frame, output_column) if output_column else frame

    def _append_vector_column(self, frame: DataFrame, output_column: str) -> DataFrame:
        """Assemble the selected columns of `frame` into the new vector column `output_column`."""
        if output_column in frame.columns:
            raise InputError(f"The DataFrame already has a column {output_column!r}. Set outputCol to another name.")
        supported_types = (types.NumericType, types.BooleanType)
        unsupported_columns = [
            name for name in self.selected if not isinstance(frame.schema[name].dataType, supported_types)
        ]
        if unsupported_columns:
            raise InputError(
                "outputCol requires numeric or boolean columns, but the selected columns include "
                f"{format_values(unsupported_columns)}. Add a StringIndexer before this stage and name its output in "
                "`inputCols` and `categorical`, or omit outputCol."
            )
        renamed_frame, aliases = _rename_columns_by_index(frame)
        input_aliases = [aliases[name] for name in self.selected]
        assembler = VectorAssembler(inputCols=input_aliases, outputCol="vector", handleInvalid="keep")
        assembled_frame = assembler.transform(renamed_frame)
        # The vector's metadata names its features by their aliases, so restore the original names.
        metadata = deepcopy(assembled_frame.schema["vector"].metadata)
        for feature in chain.from_iterable(metadata["ml_attr"].get("attrs", {}).values()):
            feature["name"] = self.selected[feature["idx"]]
        return assembled_frame.withMetadata("vector", metadata).toDF(*frame.columns, output_column)


class ReductSelector(Estimator, _SelectorParams):
    """An estimator that selects the columns of a reduct, or with `method="select"` the best predictors of the label.

    Set its parameters in the constructor, with `setParams`, or in a `ParamGridBuilder`. A parameter that is not set
    has the default of `sparkred.reduce` or `sparkred.select`. `fit` returns a `ReductSelectorModel`.

    Args:
        **params: Values for the parameters below.

    Attributes:
        inputCols: The candidate columns, by name or glob. The default is all columns except the label.
        labelCol: The label column, by default `label`. A row is unlabeled if its label is null or NaN.
        unlabelled: Set this to True if the DataFrame has no label column.
        groupCol: The column that groups related rows, like the option `group`. It passes through the model.
        weightCol: The column of row weights, like the option `weight`. It passes through the model.
        outputCol: The name of a vector column to add. By default none is added. The selected columns must then be
            numeric or boolean, and null becomes NaN.
        method: `informed`, `widar`, `neighborhood`, `semi-d` or `semi-p` for a reduct, or `select`. The default is
            `informed`, or `widar` if `costs` is set.
        keep: The columns that are always selected, by name or glob.
        ignore: The columns that are never selected, by name or glob.
        categorical: The columns to treat as categorical, by name or glob.
        numeric: The columns to treat as numeric, by name or glob.
        scaling: How the unit of each numeric column is computed, as in `sparkred.reduce`.
        delta: The radius in those units, as in `sparkred.reduce`.
        lambda_: The divisor of the default `delta`, as in `sparkred.reduce`.
        search: The search strategy, as in `sparkred.reduce`.
        coverage: The fraction of discernible pairs that the reduct must discern, as in `sparkred.reduce`.
        precision: The precision of the neighborhood approximations, as in `sparkred.reduce`.
        metric: The distance that defines neighborhoods, as in `sparkred.reduce`.
        top: The number of columns to select, as in `sparkred.select`.
        sample: The number of labeled rows to score on, as in `sparkred.select`.
        seed: The random seed.
        costs: The path of a table of costs, or a dict from name or glob to a cost or a (cost, group) pair.
        budget: The maximum total cost of the selected columns, as in `sparkred.select`.
        threads: The number of threads, as in `sparkred.reduce`.
        memory: The memory target of each process, such as `2g`.
        workDir: A directory for temporary files that all executors can access.
    """

    inputCols = _create_param(
        "inputCols", "the candidate columns, by name or glob (default: all except the label)", tuple
    )
    labelCol = _create_param("labelCol", "the label column; a row is unlabeled if its label is null or NaN", str)
    groupCol = _create_param("groupCol", "the column that groups related rows, such as those of one customer", str)
    weightCol = _create_param("weightCol", OPTION_FIELDS["weight"].metadata["help"], str)
    method = _create_param("method", f"one of {', '.join(ADAPTER_METHODS)}", str)
    workDir = _create_param("workDir", OPTION_FIELDS["work_dir"].metadata["help"], str)
    unlabelled = _create_option_param("unlabelled")
    keep = _create_option_param("keep")
    ignore = _create_option_param("ignore")
    categorical = _create_option_param("categorical")
    numeric = _create_option_param("numeric")
    scaling = _create_option_param("scaling")
    delta = _create_option_param("delta")
    lambda_ = _create_option_param("lambda_")
    search = _create_option_param("search")
    coverage = _create_option_param("coverage")
    precision = _create_option_param("precision")
    metric = _create_option_param("metric")
    top = _create_option_param("top")
    sample = _create_option_param("sample")
    seed = _create_option_param("seed")
    costs = _create_param("costs", "the cost of each column, as a dict or the path of a table", dict)
    budget = _create_option_param("budget")
    threads = _create_option_param("threads")
    memory = _create_option_param("memory")

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(labelCol="label")
        self.setParams(**params)

    def setInputCols(self, value: Sequence[str]) -> Self:
        """Set `inputCols` to `value`, and return this instance."""
        return self.setParams(inputCols=value)

    def getInputCols(self) -> list[str] | None:
        """Return `inputCols`, or None if it is not set."""
        return self._get_param_or_none("inputCols")

    def setLabelCol(self, value: str) -> Self:
        """Set `labelCol` to `value`, and return this instance."""
        return self.setParams(labelCol=value)

    def getLabelCol(self) -> str:
        """Return `labelCol`."""
        return self._get_param_or_none("labelCol")

    @override
    @convert_messages_for_caller()
    def _fit(self, dataset: DataFrame) -> ReductSelectorModel:
        role_columns = self._resolve_role_columns(dataset.columns)
        input_patterns = self.getInputCols()
        input_columns = dataset.columns
        if input_patterns is not None:
            input_columns = find_columns(input_patterns, dataset.columns, "inputCols")
        candidates = [
            name for name in input_columns if name not in role_columns.values() and not SPLIT_COLUMN_PATTERN.match(name)
        ]

        method = self._get_param_or_none("method")
        parameters = self._get_search_parameters() | role_columns
        if parameters["costs"] is not None:  # it may list columns outside inputCols, which the search never sees
            with use_hadoop_settings([parameters["costs"]], None, dataset.sparkSession):
                parameters["costs"] = match_costs(read_adapter_costs(parameters["costs"], dataset.columns), candidates)
        options = build_method_options(method, parameters)
        run_search: Callable[..., Any] = sparkred.select if method == SELECT_METHOD else sparkred.reduce
        required_columns = list(dict.fromkeys([*candidates, *role_columns.values()]))
        result = run_search(
            _select_columns(dataset, required_columns),
            **asdict(options),
            threads=self._get_param_or_none("threads"),
            memory=self._get_param_or_none("memory"),
            work_dir=self._get_param_or_none("workDir"),
        )
        # A column that the search excluded, such as an identifier, is not an attribute and passes through.
        dropped_columns = [name for name in candidates if name not in result.chosen and name not in result.left_out]
        model = ReductSelectorModel(
            selectedCols=result.chosen,
            droppedCols=dropped_columns,
            totalCost=result.cost,
            outputCol=self.getOutputCol(),
        )
        model.result = result
        return model

    def _resolve_role_columns(self, column_names: list[str]) -> dict[str, str]:
        """Find the label, group and weight columns among `column_names`, and return those in use by role."""
        role_columns = {}
        for role in ("label", "group", "weight"):
            name = self._get_param_or_none(f"{role}Col")
            is_disabled = role == "label" and self._get_param_or_none("unlabelled")
            if name is not None and not is_disabled:
                role_columns[role] = find_column(name, column_names, f"{role}Col", by_position=False)
        return role_columns

    def _get_search_parameters(self) -> dict[str, Any]:
        """Return the values of the parameters that are named after an option of the search, except `method`."""
        option_names = {*ReduceOptions.get_field_names(), *SelectOptions.get_field_names()} - {"method"}
        return {param.name: self._get_param_or_none(param.name) for param in self.params if param.name in option_names}

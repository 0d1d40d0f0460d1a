"""The base class of the scikit-learn estimators, which converts their input to a dataset and pickles them."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_consistent_length, column_or_1d, validate_data

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Dataset, decode_schema, partition_table
from sparkred.io.formats.dataframes import is_from_package
from sparkred.io.read_spec import ReadSpec
from sparkred.io.reader import open_with_spec
from sparkred.io.sparse import collect_columns
from sparkred.options.columns import ColumnOptions
from sparkred.options.read import ReadOptions
from sparkred.sklearn.labels import ROLE_BY_FIT_PARAMETER, check_index_order, decode_bytes
from sparkred.sklearn.legacy_pickles import upgrade_estimator_state
from sparkred.sklearn.pickle_format import decode_estimator_state, encode_estimator_state

ColumnSpec = str | Sequence[str | int] | None
MIN_FIT_ROW_COUNT = 2
COLUMN_LIST_PARAMETERS = {"keep", "ignore", "categorical", "numeric", "attributes"}
NON_SEARCH_PARAMETERS = ("method", "missing_label", "incremental", "case", "threads", "memory")


def is_dataframe(features: Any) -> bool:
    """Return whether `features` is a pandas or Polars DataFrame, or an Arrow table."""
    is_from_dataframe_library = any(is_from_package(features, package) for package in ("pandas", "polars", "pyarrow"))
    return is_from_dataframe_library and hasattr(features, "columns")


class TableEstimator(BaseEstimator):
    """A scikit-learn estimator that treats `X` and `y` as one table with named columns."""

    _role_column_names: ClassVar[dict[str, str]] = {"label": "y"}  # error messages show these names
    # Declared here and not in the signature of `fit`, where scikit-learn would expect a weight to be a repeat count.
    __metadata_request__fit = dict.fromkeys(ROLE_BY_FIT_PARAMETER)

    def __getstate__(self) -> dict[str, Any]:
        return encode_estimator_state(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        default_parameters = type(self)().get_params()  # a pickle lacks the parameters that later releases added
        super().__setstate__(default_parameters | decode_estimator_state(upgrade_estimator_state(state)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags

    def _validate_inputs(self, features: Any, y: Any, reset: bool, min_row_count: int) -> tuple[Any, pd.Series]:
        """Validate `features` and `y`, and return them with `y` as a Series, which is all None if `y` is None.

        With `reset`, record the number and names of the features. Otherwise, check them against the recorded ones.
        """
        if y is None and reset and self.__sklearn_tags__().target_tags.required:
            # scikit-learn's estimator checks require this wording.
            raise InputError(f"{self!r} requires y to be passed, but the target y is None. Pass the labels as y.")
        if isinstance(features, list) and np.asarray(features).dtype.kind == "U":
            features = np.array(features, object)  # otherwise NumPy converts the numbers to strings too
        features = validate_data(
            self,
            features,
            reset=reset,
            skip_check_array=is_dataframe(features),
            accept_sparse=True,
            dtype=None,
            ensure_all_finite=False,
            ensure_min_samples=min_row_count,
        )
        check_index_order(features, y, "y")
        if y is None:
            y = [None] * np.shape(features)[0]
        elif not isinstance(y, list | pd.Series):
            y = column_or_1d(y, warn=True)
        labels = pd.Series(y, copy=True)
        check_consistent_length(features, labels)
        return features, labels.reset_index(drop=True)

    def _get_input_column_names(self) -> list[str]:
        """Return the column names of `X`, which are x0, x1, ... for an array."""
        return list(getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)]))

    def _generate_role_column_name(self, role: str) -> str:
        """Return a name for the label, group or weight column that differs from every column name of `X`."""
        used_names = set(map(normalize_name, self._get_input_column_names()))
        name = self._role_column_names.get(role, role)
        while name in used_names:
            name += "_"
        return name

    def _resolve_column_name(self, parameter_name: str, column: Any) -> str:
        """Return the name of `column`, which is a name, a glob or an index in the parameter `parameter_name`."""
        if isinstance(column, str):
            return column
        is_integer = isinstance(column, numbers.Integral) and not isinstance(column, bool)
        if not is_integer or column not in range(self.n_features_in_):
            raise InputError(
                f"`{parameter_name}` must contain column names or indices from 0 to {self.n_features_in_ - 1}, "
                f"got {column!r}."
            )
        return str(self.feature_names_in_[column]) if hasattr(self, "feature_names_in_") else f"x{column}"

    def _build_option_values(self, roles: Sequence[str]) -> dict[str, Any]:
        """Convert the estimator's parameters to option values, and add the column name of each of `roles`."""
        values = {name: value for name, value in self.get_params().items() if name not in NON_SEARCH_PARAMETERS}
        for name in COLUMN_LIST_PARAMETERS & values.keys():
            if np.iterable(values[name]) and not isinstance(values[name], str):
                values[name] = [self._resolve_column_name(name, column) for column in values[name]]
        return values | {role: self._generate_role_column_name(role) for role in roles}

    def _build_first_read_spec(self, options: ColumnOptions) -> ReadSpec:
        """Return the spec that reads the `X` of `fit`, for the column types in `options`."""
        return ReadSpec(
            ReadOptions(case=self.case),
            categorical_columns=list(options.categorical),
            numeric_columns=list(options.numeric),
            unvalidated_columns=list(options.ignore),
        )

    def _build_dataset(
        self, features: Any, role_columns: Mapping[str, pa.ChunkedArray], read_spec: ReadSpec, engine: Engine
    ) -> Dataset:
        """Build a dataset from `features` and `role_columns`, the label, group and weight values by role."""
        column_names = self._get_input_column_names()
        if is_from_package(features, "pandas"):  # a named index would otherwise be read as a column
            features = features.reset_index(drop=True).set_axis(column_names, axis="columns")
        dataset = open_with_spec(features, read_spec, engine)
        columns = collect_columns(dataset, dataset.schema.names).values()
        table = pa.table(list(map(decode_bytes, columns)), column_names)
        for role, values in role_columns.items():
            table = table.append_column(self._generate_role_column_name(role), values)
        new_names = dict(zip(dataset.schema.names, column_names, strict=True))
        declared_types = {new_names[name]: declared_type for name, declared_type in dataset.declared_types.items()}
        partitions = partition_table(table, engine)
        return replace(
            dataset, schema=decode_schema(table.schema), partitions=partitions, declared_types=declared_types
        )

"""The scikit-learn feature selector."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.feature_selection import SelectorMixin
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from sparkred.api.adapters import TrainingTable, build_method_options, read_adapter_costs
from sparkred.api.models import fit_model, raise_if_degenerate
from sparkred.conformance.conformer import build_read_spec, conform_dataset
from sparkred.engine.base import Engine
from sparkred.engine.factory import create_engine
from sparkred.errors import InputError
from sparkred.io.dataset import collect_table
from sparkred.io.types import is_numeric_or_temporal
from sparkred.model.costs import CostMapping
from sparkred.options.keywords import convert_messages_for_caller, format_for_caller
from sparkred.options.methods import REDUCT_METHODS, SELECT_METHOD
from sparkred.options.model import ReduceOptions, SelectOptions
from sparkred.options.runtime import RuntimeOptions
from sparkred.preprocessing.roles import assign_roles
from sparkred.results.column_table import ColumnListResult
from sparkred.sklearn.base import MIN_FIT_ROW_COUNT, ColumnSpec, TableEstimator, is_dataframe
from sparkred.sklearn.labels import (
    MINUS_ONE_LABELS,
    ROLE_BY_FIT_PARAMETER,
    parse_fit_parameters,
    resolve_unlabeled_sentinels,
    to_arrow_column,
)
from sparkred.sklearn.pickle_format import PartialFitState


def _append_batch(
    previous: PartialFitState, batch: TrainingTable, unlabeled_sentinels: Sequence[Any], engine: Engine
) -> tuple[TrainingTable, bool]:
    """Append `batch` to the rows of `previous`, and return them with whether its model can be updated incrementally.

    A new batch can change whether -1 is one of the `unlabeled_sentinels` or a class. The earlier labels are then
    converted again, and the model must be fitted from scratch.
    """
    previous_sentinels = resolve_unlabeled_sentinels(previous.raw_labels, previous.missing_label)
    if unlabeled_sentinels != previous_sentinels and previous.raw_labels.isin(MINUS_ONE_LABELS).any():
        labels = to_arrow_column(previous.raw_labels, unlabeled_sentinels, engine)
        relabeled_table = previous.training_table.with_columns({str(previous.roles.label): labels})
        return relabeled_table.concat_batch(batch), False
    return previous.training_table.concat_batch(batch), previous.can_update


class ReductSelector(SelectorMixin, TableEstimator):
    """A transformer that keeps the columns of a reduct, or with `method="select"` the best predictors of the label.

    Columns are specified by name, by glob, or by 0-based index. The columns of an array are named `x0`, `x1`, and so
    on. For a parameter of `sparkred.reduce` or `sparkred.select`, None means the default of that function.

    Args:
        method: `informed`, `widar`, `neighborhood`, `semi-d` or `semi-p` for a reduct, or `select` for the best
            columns for a model. The default is `informed`, or `widar` if `costs` is set.
        top: The number of columns to select, as in `sparkred.select`.
        keep: The columns that are always selected.
        ignore: The columns that are never selected.
        categorical: The columns to treat as categorical. `["y"]` declares that the label is a class.
        numeric: The columns to treat as numeric. With `method="select"`, `["y"]` declares a regression target.
        scaling: How the unit of each numeric column is computed, as in `sparkred.reduce`.
        delta: The radius in those units, as in `sparkred.reduce`.
        lambda_: The divisor of the default `delta`, as in `sparkred.reduce`.
        search: The search strategy, as in `sparkred.reduce`.
        coverage: The fraction of discernible pairs that the reduct must discern, as in `sparkred.reduce`.
        precision: The precision of the neighborhood approximations, as in `sparkred.reduce`.
        metric: The distance that defines neighborhoods, as in `sparkred.reduce`.
        sample: The number of labeled rows to score on, as in `sparkred.select`.
        seed: The random seed.
        costs: The cost of each column: a list in the order of `X`, or a mapping, table or path as in `sparkred.reduce`.
            A mapping has a cost, or a pair of a cost and a group, for each name, glob or index.
        budget: The maximum total cost of the selected columns, as in `sparkred.select`.
        missing_label: The label that marks an unlabeled row, in addition to None and NaN. With `"auto"` (the
            default) it is -1, as elsewhere in scikit-learn, but -1 is a class if the only other label is +1 or if
            other labels are negative. If the other labels are 0 and 1, -1 is ambiguous and `fit` raises. With None,
            -1 is always a class. Any other value, such as -1 or `"unknown"`, always marks an unlabeled row.
        incremental: Whether to keep the training rows, which `partial_fit` needs. They are then also in the
            estimator's pickle, so pass False for a small pickle.
        case: `fold` to read text that differs only by case as one category, or `keep` to keep it distinct. By default,
            a later batch's `yes` matches a fitted `Yes`, and an ambiguous code such as `aa` for `Aa` is rejected.
        threads: The number of threads, as in `sparkred.reduce`.
        memory: The memory target, such as `2g`, as in `sparkred.reduce`.

    Attributes:
        selected_: The names of the selected columns, in the order selected. `transform`, `get_support` and
            `get_feature_names_out` use the column order of `X` instead.
        support_: A boolean array that is True for each selected column of `X`.
        result_: The `ReduceResult` or `SelectResult` of the last fit.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: The column names of `X`. It is defined only if they are all strings.
    """

    __metadata_request__partial_fit = dict.fromkeys(ROLE_BY_FIT_PARAMETER)

    def __init__(
        self,
        method: str | None = None,
        *,
        top: int | None = None,
        keep: ColumnSpec = None,
        ignore: ColumnSpec = None,
        categorical: ColumnSpec = None,
        numeric: ColumnSpec = None,
        scaling: str | None = None,
        delta: float | None = None,
        lambda_: float | None = None,
        search: str | None = None,
        coverage: float | None = None,
        precision: float | None = None,
        metric: str | None = None,
        sample: int | None = None,
        seed: int | None = None,
        costs: Any = None,
        budget: float | None = None,
        missing_label: Any = "auto",
        incremental: bool = True,
        case: str | None = None,
        threads: int | None = None,
        memory: str | None = None,
    ) -> None:
        self.method = method
        self.top = top
        self.keep = keep
        self.ignore = ignore
        self.categorical = categorical
        self.numeric = numeric
        self.scaling = scaling
        self.delta = delta
        self.lambda_ = lambda_
        self.search = search
        self.coverage = coverage
        self.precision = precision
        self.metric = metric
        self.sample = sample
        self.seed = seed
        self.costs = costs
        self.budget = budget
        self.missing_label = missing_label
        self.incremental = incremental
        self.case = case
        self.threads = threads
        self.memory = memory

    @convert_messages_for_caller()
    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """Select columns of `X` from scratch, discarding any earlier fit.

        Args:
            X: An array, a sparse matrix, a pandas or Polars DataFrame, or an Arrow table. It may contain strings and
                missing values.
            y: The label of each row. If None, every row is unlabeled. With `method="select"`, it may be a regression
                target.
            **fit_params: `sample_weight` and `groups`, each with one value per row. They work like the options
                `weight` and `group`, so a weight is a row's importance and not a repeat count.

        Returns:
            This estimator.

        Raises:
            InputError: If a parameter is invalid, or the rows cannot determine a selection, for example because they
                have only one class.
        """
        self.__dict__.pop("support_", None)  # marks the estimator as unfitted
        return self._fit_batch(X, y, fit_params, is_partial=False)

    @available_if(lambda self: self.incremental)
    @convert_messages_for_caller()
    def partial_fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """Add the rows of `X`, and change the selection only as much as they require.

        For a reduct, the WIDIAR algorithm counts only the pairs that include a new row. The radii remain those of the
        first batch, unless a column's type changes; that automatic refit does not check for sentinel values. With
        `method="select"`, all rows so far are scored, and a column is replaced only by a clearly better one. While the
        rows so far cannot determine a selection, this method warns where `fit` would raise.

        Args:
            X: The new rows, with the same columns as the first batch.
            y: The label of each new row, as in `fit`.
            **fit_params: `sample_weight` and `groups`, as in `fit`. Pass each with every batch or with none.

        Returns:
            This estimator.

        Raises:
            InputError: If the parameters have changed since the first batch.
        """
        return self._fit_batch(X, y, fit_params, is_partial=True)

    def transform(self, X: Any) -> Any:
        """Reduce `X` to the selected columns.

        Args:
            X: Rows with the same columns as in `fit`.

        Returns:
            The selected columns in the order of `X`, as an array unless `set_output` requests a DataFrame. A sparse
            matrix stays sparse, in CSR format.
        """
        check_is_fitted(self)
        if not is_dataframe(X):
            return super().transform(X)
        # Select before converting: a frame that mixes dates, strings and numbers converts only to the dtype `object`.
        selected_frame = self._transform(validate_data(self, X, reset=False, skip_check_array=True))
        returns_array = _get_output_config("transform", self)["dense"] == "default"
        return np.asarray(selected_frame) if returns_array else selected_frame

    @property
    def cost_(self) -> float | None:
        """The total cost of the selected columns, with each group paid once. It is None without `costs`."""
        return cast(ColumnListResult, self.result_).cost

    def _fit_batch(self, features: Any, y: Any, fit_params: dict[str, Any], is_partial: bool) -> Self:
        """Fit on `features` and `y`, continuing from the earlier batches if the estimator is already fitted."""
        is_first_batch = not self.__sklearn_is_fitted__()
        min_row_count = 1 if is_partial else MIN_FIT_ROW_COUNT
        features, labels = self._validate_inputs(features, y, is_first_batch, min_row_count)
        role_values = parse_fit_parameters(features, fit_params)
        option_values = self._build_option_values(["label", *role_values])
        options = build_method_options(self.method, option_values | {"costs": self._read_costs()})
        previous = None if is_first_batch else self._get_compatible_state(options)
        all_labels = pd.concat([previous.raw_labels, labels], ignore_index=True) if previous else labels
        unlabeled_sentinels = resolve_unlabeled_sentinels(all_labels, self.missing_label)

        with create_engine(RuntimeOptions(threads=self.threads, memory=self.memory)) as engine:
            role_columns = {"label": to_arrow_column(labels, unlabeled_sentinels, engine)}
            role_columns |= {role: to_arrow_column(values, (), engine) for role, values in role_values.items()}
            if previous:
                batch = self._build_later_batch(previous, features, role_columns, engine)
                roles = previous.roles
                table, is_incremental_update = _append_batch(previous, batch, unlabeled_sentinels, engine)
            else:
                dataset = self._build_dataset(features, role_columns, self._build_first_read_spec(options), engine)
                roles = assign_roles(dataset, options)
                table = TrainingTable.from_dataset(dataset, roles)
                is_incremental_update = False
            if previous and is_incremental_update:
                change_set = table.build_change_set(previous.training_table.row_count, engine)
                model, _ = previous.model.update(change_set, engine)
            else:
                model = fit_model(table.to_dataset(engine), roles, options, engine, incremental=self.incremental)
            if not is_partial:
                raise_if_degenerate(model)
            model = model.detach_from_engine()

        if model.degenerate_reason:
            message = format_for_caller(f"The rows so far cannot determine a selection. {model.degenerate_reason}")
            warnings.warn(message, stacklevel=4)  # the caller of the decorated `partial_fit`
        can_update = is_incremental_update or not model.degenerate_reason
        self._set_fitted_attributes(
            PartialFitState(model, can_update, table, roles, all_labels, options, self.missing_label)
        )
        return self

    def _read_costs(self) -> CostMapping | None:
        """Validate the parameter `costs` against the columns of `X`, and replace its indices with names."""
        costs = self.costs
        if isinstance(costs, list | tuple | np.ndarray):
            costs = dict(enumerate(costs))
        if isinstance(costs, Mapping | pd.Series):
            costs = {self._resolve_column_name("costs", column): cost for column, cost in costs.items()}
        return read_adapter_costs(costs, self._get_input_column_names())

    def _build_later_batch(
        self, previous: PartialFitState, features: Any, role_columns: Mapping[str, pa.ChunkedArray], engine: Engine
    ) -> TrainingTable:
        """Build the table of a batch, with the units, categories and booleans of the earlier rows in `previous`."""
        table = previous.training_table
        schema = table.build_fitted_schema()
        options = replace(table.read_options, case=self.case)
        batch = self._build_dataset(features, role_columns, build_read_spec(schema, options), engine)
        # Numbers and times keep their types, which may promote those of the earlier rows.
        nominal_schema = {
            name: column for name, column in schema.items() if not is_numeric_or_temporal(column.data_type)
        }
        conformed = collect_table(conform_dataset(batch, nominal_schema, options), list(nominal_schema))
        return TrainingTable.from_dataset(batch, previous.roles).with_columns(
            dict(zip(nominal_schema, conformed.columns, strict=True))
        )

    def _get_compatible_state(self, options: ReduceOptions | SelectOptions) -> PartialFitState:
        """Return the state after the earlier batches, or raise `InputError` if they did not have these `options`."""
        state = self._partial_fit_state
        if state and (options.group, options.weight) != (state.roles.group, state.roles.weight):
            raise InputError(
                "Some batches were passed with `groups` or `sample_weight`, and some without. "
                "Pass the same keywords with every batch."
            )
        if state is None or (options, self.missing_label) != (state.options, state.missing_label):
            raise InputError("The parameters have changed since the first batch. Restore them, or call `fit`.")
        return state

    def _set_fitted_attributes(self, state: PartialFitState) -> None:
        self.result_ = state.model.result
        self.selected_ = state.model.selected_attributes
        self.support_ = np.isin(self._get_input_column_names(), self.selected_)
        self._partial_fit_state: PartialFitState | None = state if self.incremental else None

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_is_fitted__(self) -> bool:
        # The default test accepts any attribute that ends in an underscore, including the parameter `lambda_`.
        return hasattr(self, "support_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.method == SELECT_METHOD or (
            self.method in REDUCT_METHODS and "unlabelled" not in REDUCT_METHODS[self.method].supported_options
        )
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

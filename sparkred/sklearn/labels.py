"""Validate the labels and other per-row values that the scikit-learn estimators receive, and convert them to Arrow."""

import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa
from sklearn.utils.validation import check_consistent_length, column_or_1d

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.dataset import collect_table
from sparkred.io.formats.dataframes import open_in_memory_data
from sparkred.io.types import get_value_type

ROLE_BY_FIT_PARAMETER = {"sample_weight": "weight", "groups": "group"}
# The strings occur because NumPy converts a list of both strings and numbers to strings.
MINUS_ONE_LABELS = (-1, "-1")
PLUS_ONE_LABELS = (1, "1", "+1")


def resolve_unlabeled_sentinels(labels: pd.Series, missing_label: Any) -> Sequence[Any]:
    """Return the values that mark an unlabeled row in `labels`, according to the parameter `missing_label`.

    With "auto", -1 marks an unlabeled row, unless the only other label is +1 or other labels are negative too.

    Raises:
        InputError: If `missing_label` is "auto" and the labels are -1, 0 and 1, which is ambiguous.
    """
    if missing_label is None:
        return ()
    if not (isinstance(missing_label, str) and missing_label == "auto"):
        return (missing_label,)

    distinct_labels = set(labels.dropna().unique())
    other_labels = distinct_labels.difference(MINUS_ONE_LABELS)
    if other_labels != distinct_labels:
        other_numbers = pd.to_numeric(pd.Series(list(other_labels), dtype=object), errors="coerce")
        if set(other_numbers) == {0, 1}:
            raise InputError(
                "The labels are -1, 0 and 1, so -1 may be a class or may mark unlabeled rows. "
                "Pass missing_label=None if it is a class, or missing_label=-1 if it is not."
            )
    has_other_negatives = any(isinstance(label, numbers.Real) and label < 0 for label in other_labels)
    is_plus_minus_one = bool(other_labels) and other_labels.issubset(PLUS_ONE_LABELS)
    return () if has_other_negatives or is_plus_minus_one else MINUS_ONE_LABELS


def to_arrow_column(values: pd.Series, null_sentinels: Sequence[Any], engine: Engine) -> pa.ChunkedArray:
    """Convert `values` to an Arrow column, in which NaN and each of `null_sentinels` is null."""
    is_null = values.isin(null_sentinels) | values.isna()
    dataset = open_in_memory_data({"y": values.astype(object).mask(is_null, None)}, engine)
    return decode_bytes(collect_table(dataset, ["y"])["y"])


def decode_bytes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `column` to strings if it contains UTF-8 bytes, as the categories from `scipy.io.arff` do."""
    if get_value_type(column.type) in (pa.binary(), pa.large_binary()):
        with suppress(pa.ArrowInvalid):  # other binary data is excluded from the attributes, and the result says so
            return column.cast(pa.string())
    return column


def check_index_order(features: Any, values: Any, parameter_name: str) -> None:
    """Raise InputError if the pandas index of `values` is that of `features` in another order.

    scikit-learn pairs rows by position and pandas pairs them by index, so the caller may mean either.
    """
    if not (isinstance(features, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)):
        return
    if not values.index.equals(features.index) and set(values.index) == set(features.index):
        raise InputError(
            f"`{parameter_name}` has the index of X in another order. Pass {parameter_name}.loc[X.index] to pair the "
            f"rows by index, or {parameter_name}.to_numpy() to pair them by position."
        )


def parse_fit_parameters(features: Any, fit_params: Mapping[str, Any]) -> dict[str, pd.Series]:
    """Return the values of `sample_weight` and `groups` in `fit_params`, under the roles `weight` and `group`.

    Raises:
        TypeError: If `fit_params` has another keyword.
        ValueError: If a parameter does not have one value for each row of `features`.
    """
    unknown_names = fit_params.keys() - ROLE_BY_FIT_PARAMETER
    if unknown_names:
        raise TypeError(f"Unexpected keyword {min(unknown_names)!r}. Pass `sample_weight` or `groups`.")
    check_consistent_length(features, *fit_params.values())
    for name, values in fit_params.items():
        check_index_order(features, values, name)
    return {
        ROLE_BY_FIT_PARAMETER[name]: pd.Series(column_or_1d(values))
        for name, values in fit_params.items()
        if values is not None
    }

"""Encode the fitted state of the scikit-learn estimators in a versioned format that refers to no sparkred class.

The encoded state is the estimator's `__dict__`, with these differences:

- `_sparkred_format` is the format version.
- `result_` is a dict with the keys of the result's JSON.
- `_partial_fit_state` is a dict. It contains the model's summary as a state's manifest stores it, and the pair states
  and the training rows as Arrow IPC streams.

The keys of these dicts are a stored format. To change one, increment `PICKLE_FORMAT` and keep reading the old format.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from sparkred.api.adapters import TrainingTable
from sparkred.api.models import restore_model
from sparkred.errors import InputError
from sparkred.io.dataset import Dataset, InMemoryPartition
from sparkred.model import Model
from sparkred.model.summary import ModelSummary, StoredModel, StoredRoles
from sparkred.options.model import ReduceOptions, SelectOptions
from sparkred.options.read import ReadOptions
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.reduction.model import ReductModel
from sparkred.results.deserialization import deserialize_fit_result

PICKLE_FORMAT = 1
FORMAT_KEY = "_sparkred_format"
RESULT_KEY = "result_"
PARTIAL_FIT_KEY = "_partial_fit_state"


@dataclass(frozen=True)
class PartialFitState:
    """The data that the next call of `partial_fit` continues from.

    Attributes:
        model: The model of all rows so far.
        can_update: Whether `model` can be updated incrementally. It cannot while every fit has been degenerate, for
            example because the rows have only one class.
        training_table: All rows so far.
        roles: The column roles that were assigned for the first batch.
        raw_labels: All labels as they were passed, before unlabeled sentinels such as -1 became null.
        options: The search options of the first batch.
        missing_label: The parameter `missing_label` of the first batch.
    """

    model: Model
    can_update: bool
    training_table: TrainingTable
    roles: ColumnRoles
    raw_labels: pd.Series
    options: ReduceOptions | SelectOptions
    missing_label: Any


def encode_estimator_state(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of an estimator's `attributes` in the current pickle format."""
    state = {**attributes, FORMAT_KEY: PICKLE_FORMAT}
    if RESULT_KEY in state:
        state[RESULT_KEY] = encode_record(state[RESULT_KEY])
    if state.get(PARTIAL_FIT_KEY) is not None:
        state[PARTIAL_FIT_KEY] = _encode_partial_fit_state(state[PARTIAL_FIT_KEY])
    return state


def decode_estimator_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the estimator attributes that `encode_estimator_state` encoded as `state`.

    Raises:
        InputError: If a later release of sparkred wrote `state` in a newer format.
    """
    attributes = dict(state)
    pickle_format = attributes.pop(FORMAT_KEY)
    if pickle_format > PICKLE_FORMAT:
        raise InputError(
            f"The estimator was pickled in format {pickle_format}, but this release of sparkred reads formats up to "
            f"{PICKLE_FORMAT}. Upgrade sparkred."
        )
    if RESULT_KEY in attributes:
        attributes[RESULT_KEY] = deserialize_fit_result(attributes[RESULT_KEY])
    if attributes.get(PARTIAL_FIT_KEY) is not None:
        attributes[PARTIAL_FIT_KEY] = _decode_partial_fit_state(attributes[PARTIAL_FIT_KEY])
    return attributes


def encode_record(value: Any) -> Any:
    """Convert the dataclasses in `value` to dicts, and its NumPy scalars to Python scalars, recursively.

    Unlike `ResultRecord.to_dict`, this preserves values that JSON lacks, such as the dates of a witness.
    """
    if dataclasses.is_dataclass(value):
        # A record from a pickle of release 0.2.0 lacks the newer fields, which get their defaults when it is decoded.
        field_names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: encode_record(getattr(value, name)) for name in field_names}
    if isinstance(value, Mapping):
        return {str(key): encode_record(item) for key, item in value.items()}
    if isinstance(value, list):
        return [encode_record(item) for item in value]
    if isinstance(value, tuple):
        return tuple(encode_record(item) for item in value)
    return value.item() if isinstance(value, np.generic) else value


def encode_table(table: pa.Table) -> bytes:
    """Serialize `table` as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _decode_table(stream: bytes) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def encode_partitions(schema: pa.Schema, tables: Sequence[pa.Table]) -> dict[str, Any]:
    """Encode a dataset that has `schema`, and whose partitions are `tables`."""
    return {"schema": encode_table(schema.empty_table()), "partitions": [encode_table(table) for table in tables]}


def _encode_dataset(dataset: Dataset) -> dict[str, Any]:
    return encode_partitions(dataset.schema, [partition.read(dataset.schema.names) for partition in dataset.partitions])


def _decode_dataset(name: str, encoded_dataset: Mapping[str, Any]) -> Dataset:
    schema = _decode_table(encoded_dataset["schema"]).schema
    partitions = [InMemoryPartition(_decode_table(stream)) for stream in encoded_dataset["partitions"]]
    return Dataset(name, schema, partitions)


def encode_labels(labels: pd.Series) -> np.ndarray:
    """Convert `labels` to a NumPy array. Arrow cannot store them, because they may mix strings and numbers."""
    has_numpy_dtype = isinstance(labels.dtype, np.dtype)
    return np.asarray(labels.to_numpy(dtype=None if has_numpy_dtype else object))


def _encode_partial_fit_state(state: PartialFitState) -> dict[str, Any]:
    stored_model = state.model.to_stored_model()
    return {
        "summary": msgspec.to_builtins(stored_model.summary, enc_hook=encode_record),
        "pair_states": {name: _encode_dataset(dataset) for name, dataset in stored_model.pair_states.items()},
        "can_update": state.can_update,
        "rows": encode_table(pa.table(state.training_table.columns)),
        "declared_types": dict(state.training_table.declared_types),
        "units": dict(state.training_table.units),
        "read_options": state.training_table.read_options.get_non_default_values(),
        "roles": msgspec.to_builtins(StoredRoles.from_roles(state.roles), enc_hook=encode_record),
        "is_regression_target": state.roles.measured,  # None if undecided, which `StoredRoles` cannot represent
        "labels": encode_labels(state.raw_labels),
        "options": asdict(state.options),
        "missing_label": state.missing_label,
    }


def _decode_partial_fit_state(state: Mapping[str, Any]) -> PartialFitState:
    summary = msgspec.convert(state["summary"], ModelSummary)
    pair_states = {name: _decode_dataset(name, dataset) for name, dataset in state["pair_states"].items()}
    model = restore_model(StoredModel(summary, pair_states))
    options: ReduceOptions | SelectOptions
    if isinstance(model, ReductModel):
        # The accepted ranges enable the sentinel check of a state's refit, which `partial_fit` does not have.
        model = replace(model, accepted_ranges=None)
        options = ReduceOptions(**state["options"])
    else:
        options = SelectOptions(**state["options"])

    table = _decode_table(state["rows"])
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    read_options = ReadOptions.from_stored(state.get("read_options", {}), {})
    roles = msgspec.convert(state["roles"], StoredRoles).to_roles()
    return PartialFitState(
        model=model,
        can_update=state["can_update"],
        training_table=TrainingTable(columns, state["declared_types"], state.get("units", {}), read_options),
        roles=replace(roles, measured=state["is_regression_target"]),
        raw_labels=pd.Series(state["labels"], dtype=state["labels"].dtype),
        options=options,
        missing_label=state["missing_label"],
    )

"""Create the first version of a state."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.errors import CommitConflictError, InputError
from sparkred.io.dataset import Dataset, DerivedPartition, zip_with_row_offsets
from sparkred.io.types import get_canonical_type
from sparkred.model.summary import StoredModel
from sparkred.options.base import PathOrUri
from sparkred.options.drift import DriftOptions, DriftThresholds
from sparkred.options.read import ReadOptions
from sparkred.phases import track_phase
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.state.data.directory import StateDirectory, open_state_directory
from sparkred.state.data.files import SCRATCH_DIRECTORY, DataFileWriter, list_data_files, parse_file_version
from sparkred.state.data.segments import write_all_rows, write_model
from sparkred.state.drift.thresholds import merge_thresholds
from sparkred.state.merge.id_validation import validate_dataset_ids
from sparkred.state.metadata.manifest import Manifest, VersionData
from sparkred.state.metadata.schema import StateSchema, choose_row_id_column
from sparkred.state.metadata.transaction import Transaction, create_unshared_storage_error
from sparkred.state.metadata.version import StateVersion, find_latest_version

FIRST_VERSION = 1


@dataclass(frozen=True)
class RowIdPartition(DerivedPartition):
    """The rows of `parent` with the additional column `row_id_column`, which counts up from `first_row_id`."""

    row_id_column: str
    first_row_id: int

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.parent.read([name for name in columns if name != self.row_id_column])
        row_ids = pa.array(np.arange(self.first_row_id, self.first_row_id + self.row_count))
        return pa.table({name: row_ids if name == self.row_id_column else table[name] for name in columns})


def reject_existing_state(state_uri: PathOrUri) -> None:
    """Raise InputError if `state_uri` already contains a state.

    Data files of version 1 without a manifest do not count as a state: a killed run leaves them.
    """
    directory = open_state_directory(state_uri)
    if find_latest_version(directory):
        raise _create_state_exists_error(directory)
    if any(parse_file_version(path) > FIRST_VERSION for path in list_data_files(directory)):
        raise _create_state_exists_error(directory)


def _create_state_exists_error(directory: StateDirectory) -> InputError:
    return InputError(
        f"There is already a state at {directory.uri}, and a state is never overwritten. "
        "Run `sparkred update` or `sparkred refit` on it, or set --state to another directory."
    )


@dataclass(frozen=True)
class StateInitializer:
    """Creates a state in two steps: `from_dataset` before the model is fitted, and `commit_first_version` after.

    No rows are written in the first step, because the fitted model determines which columns are stored.

    Attributes:
        directory: The directory of the new state.
        dataset: The input table.
        dataset_with_row_ids: The input table with the row ids as its last column. Fit the model on this.
        read_options: The options with which `dataset` was read. Later batches are read with them too.
        drift_thresholds: The drift thresholds to store.
    """

    directory: StateDirectory
    dataset: Dataset
    dataset_with_row_ids: Dataset
    read_options: ReadOptions
    drift_thresholds: DriftThresholds

    @classmethod
    def from_dataset(
        cls,
        state_uri: PathOrUri,
        dataset: Dataset,
        roles: ColumnRoles,
        read_options: ReadOptions,
        engine: Engine,
        drift_options: DriftOptions | None = None,
    ) -> Self:
        """Validate that `dataset` can be stored at `state_uri`, and assign its row ids.

        Raises:
            InputError: A state exists at `state_uri`, the executors cannot access it, the ids are invalid, or
                `drift_options` name an unknown column.
        """
        reject_existing_state(state_uri)
        state_schema = _build_state_schema(dataset, roles, read_options)
        drift_thresholds = merge_thresholds({}, drift_options or DriftOptions(), dataset.schema.names)
        directory = open_state_directory(state_uri)
        validate_dataset_ids(dataset, state_schema.id_column_names, engine)
        _verify_shared_storage(directory, engine)
        return cls(
            directory, dataset, _append_row_ids(dataset, state_schema.row_column), read_options, drift_thresholds
        )

    @track_phase("commit")
    def commit_first_version(self, roles: ColumnRoles, model: StoredModel, engine: Engine) -> StateVersion:
        """Write `model` and the columns that `roles` requires, and commit them as version 1."""
        state_schema = _build_state_schema(self.dataset, roles, self.read_options)
        rows = self.dataset_with_row_ids
        empty_manifest = Manifest(VersionData(state_schema, segments=[]), next_row=0)
        try:
            with Transaction(StateVersion(self.directory, version=0, manifest=empty_manifest)) as transaction:
                segments = write_all_rows(transaction.writer, state_schema, rows.partitions, engine)
                content = VersionData(
                    state_schema,
                    segments,
                    delta_version=self.dataset.delta_version,
                    drift_thresholds=self.drift_thresholds,
                )
                content = write_model(transaction.writer, content, model, engine)
                return transaction.commit_manifest(Manifest(content, next_row=rows.row_count), "reduce")
        except CommitConflictError as error:
            raise _create_state_exists_error(self.directory) from error


def _verify_shared_storage(directory: StateDirectory, engine: Engine) -> None:
    """Write a probe file to `directory`, and raise InputError if a task of `engine` does not find it."""
    probe_path = DataFileWriter(directory, FIRST_VERSION).generate_path(SCRATCH_DIRECTORY, "probe")
    directory.write_bytes(probe_path, b"")
    probe_paths = [probe_path] * engine.parallelism
    is_shared = all(engine.map_tasks(directory.has_file, probe_paths, "Checking the state directory"))
    with suppress(OSError):  # A writer may lack the permission to delete. A vacuum then removes the probe file.
        directory.delete_files([probe_path])
    if not is_shared:
        raise create_unshared_storage_error(directory)


def _append_row_ids(dataset: Dataset, row_id_column: str) -> Dataset:
    partitions = [
        RowIdPartition(partition, row_id_column, row_offset)
        for partition, row_offset in zip_with_row_offsets(dataset.partitions)
    ]
    return replace(dataset, schema=dataset.schema.append(pa.field(row_id_column, pa.int64())), partitions=partitions)


def _build_state_schema(dataset: Dataset, roles: ColumnRoles, read_options: ReadOptions) -> StateSchema:
    """Return the schema that stores each column of `dataset` that `roles` requires and that has a supported type."""
    required_columns = set(roles.required_columns)
    canonical_types = {
        field.name: get_canonical_type(field.type) for field in dataset.schema if field.name in required_columns
    }
    stored_types = {name: data_type for name, data_type in canonical_types.items() if data_type is not None}
    return StateSchema(
        types=stored_types,
        id_column=roles.id or "",
        label_column=roles.label,
        row_column=choose_row_id_column(dataset.schema.names),
        unstored=[name for name in dataset.schema.names if name not in stored_types],
        declared={name: type_name for name, type_name in dataset.declared_types.items() if name in stored_types},
        read_options=read_options.get_non_default_values(),
        exact_values=True,
        from_text=dataset.has_inferred_types,
        units={name: unit for name, unit in dataset.units.items() if name in stored_types},
        narrow=[name for name in stored_types if dataset.schema.field(name).type == pa.float32()],
    )

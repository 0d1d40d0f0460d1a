"""Map the columns of a batch to the stored columns and types; any mismatch rejects the whole batch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa

from sparkred.conformance.booleans import convert_booleans
from sparkred.errors import InputError, format_values
from sparkred.io.casts import cast_or_promote, describe_data_type
from sparkred.io.column_names import find_columns, normalize_name
from sparkred.io.types import ArrowColumn, get_canonical_type, to_canonical_array
from sparkred.state.merge.batch import Batch, BatchInput
from sparkred.state.metadata.schema import StateSchema


@dataclass(frozen=True)
class SchemaMapping:
    """The correspondence between the columns of a batch and the stored columns.

    Attributes:
        state_schema: The schema after the batch, before any type is widened for the batch's values.
        input_columns: For the role of each non-empty input, its column names by stored name.
        is_label_update: Whether the rows to add have only the id and the label, and so relabel stored rows.
        extra_columns: The columns of the rows to add that the state does not store.
    """

    state_schema: StateSchema
    input_columns: dict[str, dict[str, str]]
    is_label_update: bool = False
    extra_columns: list[str] = field(default_factory=list)

    @property
    def upserted_columns(self) -> list[str]:
        """The stored names of the columns that the rows to add have."""
        return list(self.input_columns.get("add", ()))

    def promote_types(self, promoted_types: Mapping[str, pa.DataType]) -> StateSchema:
        """Return `state_schema` with the wider `promoted_types` for the columns that they name."""
        return replace(self.state_schema, types={**self.state_schema.types, **promoted_types})


def resolve_schema(batch: Batch, old_schema: StateSchema) -> SchemaMapping:
    """Apply --retire and --add-columns to `old_schema`, and map the columns of each input of `batch` to the result.

    Raises:
        InputError: If an input lacks an id column, or a column cannot be retired or added.
    """
    state_schema = _drop_retired_columns(old_schema, batch.options.retire)
    input_columns = {
        role: _map_id_columns(batch_input, state_schema) for role, batch_input in batch.nonempty_inputs.items()
    }
    if batch.add_columns_input is not None:
        state_schema = _add_new_columns(state_schema, batch.add_columns_input, old_schema)
    if "add_columns" in input_columns:
        input_columns["add_columns"] |= {name: name for name in state_schema.types if name not in old_schema.types}
    add_input = batch.nonempty_inputs.get("add")
    if add_input is None:
        return SchemaMapping(state_schema, input_columns)

    input_columns["add"] = _map_columns(add_input, state_schema.types, state_schema)
    unmapped_names = set(add_input.dataset.schema.names).difference(input_columns["add"].values())
    feed = add_input.feed
    extra_columns = sorted(name for name in unmapped_names if not (feed and feed.is_metadata_column(name)))
    has_only_id_and_label = set(input_columns["add"]) == {*state_schema.id_column_names, state_schema.label_column}
    is_label_update = has_only_id_and_label and not extra_columns and not batch.is_snapshot
    return SchemaMapping(state_schema, input_columns, is_label_update, extra_columns)


def _drop_retired_columns(state_schema: StateSchema, patterns: Collection[str]) -> StateSchema:
    """Return `state_schema` with the columns that match the --retire `patterns` moved to its unstored columns."""
    retired_names = find_columns(patterns, list(state_schema.types), "--retire")
    for name in retired_names:
        if name in (*state_schema.id_column_names, state_schema.label_column):
            raise InputError(f"--retire names {name!r}, which is the state's id or label. Name other columns.")
    return replace(
        state_schema,
        types={name: data_type for name, data_type in state_schema.types.items() if name not in retired_names},
        unstored=[*state_schema.unstored, *retired_names],
        declared={name: type_name for name, type_name in state_schema.declared.items() if name not in retired_names},
        units={name: unit for name, unit in state_schema.units.items() if name not in retired_names},
    )


def _add_new_columns(state_schema: StateSchema, batch_input: BatchInput, old_schema: StateSchema) -> StateSchema:
    """Return `state_schema` with the non-id columns of `batch_input`, none of which may be in `old_schema`."""
    input_id_names = _map_id_columns(batch_input, state_schema).values()
    existing_names = {normalize_name(name) for name in old_schema.arrow_schema.names}
    new_types = {
        column.name: get_canonical_type(column.type)
        for column in batch_input.dataset.schema
        if column.name not in input_id_names
    }
    for name, data_type in new_types.items():
        if normalize_name(name) in existing_names:
            raise InputError(
                f"--add-columns has {name!r}, but the state already has a column of that name. "
                "Pass only the id and the new columns; to replace a column, retire it in an earlier update."
            )
        if data_type is None:
            raise InputError(f"The new column {name!r} is nested or binary. Remove it from {batch_input.name}.")
    if not new_types:
        raise InputError(
            f"{batch_input.name} has only the id column. Pass --add-columns a table of the ids and the new columns."
        )
    return replace(
        state_schema,
        types=state_schema.types | new_types,
        unstored=[name for name in state_schema.unstored if name not in new_types],
        units=state_schema.units | batch_input.dataset.units,
        narrow=sorted({*state_schema.narrow, *batch_input.float32_columns}),
    )


def _map_columns(batch_input: BatchInput, stored_names: Collection[str], state_schema: StateSchema) -> dict[str, str]:
    """Return the name in `batch_input` of each of the `stored_names` that it has."""
    input_names = {name: batch_input.find_input_column(name, state_schema.types) for name in stored_names}
    return {name: input_name for name, input_name in input_names.items() if input_name is not None}


def _map_id_columns(batch_input: BatchInput, state_schema: StateSchema) -> dict[str, str]:
    """Return the name in `batch_input` of each id column of `state_schema`. Raise InputError if one is absent."""
    input_names = _map_columns(batch_input, state_schema.id_column_names, state_schema)
    absent_names = [name for name in state_schema.id_column_names if name not in input_names]
    if absent_names:
        raise InputError(
            f"{batch_input.name} is missing the id column {format_values(absent_names)}; "
            f"it has {format_values(batch_input.dataset.schema.names)}. "
            "Add the ids, or use --rename if their column has a new name."
        )
    return input_names


def cast_to_stored_type(column: ArrowColumn, name: str, state_schema: StateSchema, table_name: str) -> pa.Array:
    """Cast `column` to the type of the stored column `name`, or to a wider type if its values require that.

    The id and the label are never widened.

    Raises:
        InputError: If a value cannot be cast. The message names the input table, `table_name`.
    """
    stored_type = state_schema.types[name]
    if get_canonical_type(column.type) is None:
        raise InputError(
            f"Column {name!r} of {table_name} is nested or binary. Send it as {describe_data_type(stored_type)}."
        )
    values = convert_booleans(to_canonical_array(column), stored_type)
    is_id_or_label = name in (*state_schema.id_column_names, state_schema.label_column)
    return cast_or_promote(values, stored_type, name, table_name, allow_promotion=not is_id_or_label)

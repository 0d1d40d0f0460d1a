"""Detect ids that a batch formats differently from the state, and that would silently become new ones."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.booleans import BOOLEAN_LITERALS
from sparkred.conformance.categories import PADDED_NUMBER_PATTERN
from sparkred.conformance.variants import InputColumn, apply_value_mapping, compute_match_keys, find_variants
from sparkred.errors import InputError
from sparkred.io.casts import describe_data_type
from sparkred.io.dataset import Partition
from sparkred.io.types import STRING, get_canonical_type, to_canonical_array
from sparkred.state.data.rows import StoredRows
from sparkred.state.merge.batch import Batch
from sparkred.state.merge.schema_resolution import SchemaMapping

STATE_NAME = "the state"  # in error messages


def map_to_stored_ids(
    column: InputColumn, stored_ids: pa.Array, case_mode: str | None, is_state_from_text: bool
) -> pa.Array:
    """Return the ids in `column`, with each replaced by its equivalent in `stored_ids` if it has one.

    An id is replaced only if a file format explains the difference: the batch or the state (`is_state_from_text`) came
    from a text file, or the id is a float.

    Raises:
        InputError: Any other id has a variant in `stored_ids`, and `case_mode` is not "keep".
    """
    ids = column.values
    if ids.type not in (STRING, pa.float64()):
        return ids
    is_format_lossy = column.is_text_file or is_state_from_text or ids.type != STRING
    id_mapping = {}
    for value, variants in find_variants(ids, stored_ids, partial(compute_match_keys, is_id=True)).items():
        equivalents = column.find_format_equivalents(value, variants, STATE_NAME)
        if value in variants:
            continue
        if len(equivalents) == 1 and is_format_lossy:
            id_mapping[value] = min(equivalents)
        elif case_mode != "keep":
            raise InputError(
                f"{column.describe_mismatch(value, variants, STATE_NAME)} "
                "Use the id as it is stored, or pass --case keep if they are distinct."
            )
    return apply_value_mapping(ids, id_mapping)


def check_id_types(batch: Batch, schema_mapping: SchemaMapping, stored_rows: StoredRows) -> None:
    """Raise InputError if `batch` has numbers or booleans as ids, which cannot represent text ids of `stored_rows`."""
    state_schema = stored_rows.state_schema
    for role, batch_input in batch.nonempty_inputs.items():
        for name in state_schema.id_column_names:
            input_name = schema_mapping.input_columns[role][name]
            input_type = get_canonical_type(batch_input.dataset.schema.field(input_name).type)
            if state_schema.types[name] != STRING or input_type == STRING:
                continue
            find_example = partial(_find_unrepresentable_id, name, input_type)
            examples = batch.engine.map_tasks(find_example, stored_rows.raw_partitions, "Checking types")
            if example := next(filter(None, examples), None):
                raise InputError(
                    f"The state stores column {name!r} as text such as {example!r}, but {batch_input.name} has "
                    f"{describe_data_type(input_type)} there. Send that column as text."
                )


def _find_unrepresentable_id(column_name: str, input_type: pa.DataType, partition: Partition) -> str | None:
    """Return a string in `column_name` of `partition` that shows that `input_type` lost part of the ids, or None."""
    ids = to_canonical_array(partition.read([column_name])[0])
    if input_type == pa.bool_():
        is_unrepresentable = pc.invert(pc.is_in(ids, pa.array(BOOLEAN_LITERALS, STRING)))
    else:
        is_unrepresentable = pc.match_substring_regex(ids, PADDED_NUMBER_PATTERN)
    return next((scalar.as_py() for scalar in ids.filter(is_unrepresentable)), None)

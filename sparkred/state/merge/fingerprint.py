"""Compute the fingerprint of a batch, by which an update recognizes a batch that was already applied.

States store fingerprints, so no function here may change its result for a given input.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.io.casts import try_cast
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Partition, collect_table
from sparkred.io.types import (
    STRING,
    ArrowColumn,
    factorize_column,
    get_canonical_type,
    is_string_type,
    to_canonical_array,
)
from sparkred.options.batch import BatchOptions
from sparkred.preprocessing.kernels import hash_values
from sparkred.state.merge.batch import Batch, BatchInput

# Marks a fingerprint that is built from column checksums. Those that 0.1.0 stored ("legacy") have no prefix.
CHECKSUM_FINGERPRINT_PREFIX = "s-"
FINGERPRINT_HEX_DIGITS = 32
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
HASH_MIX_ROUNDS = 2
HASH_ROUND_SHIFT = np.uint64(32)
HASH_FINAL_SHIFT = np.uint64(29)
CANONICAL_INTEGER_PATTERN = r"^(0|-?[1-9]\d{0,17})$"  # as an int64 is printed, and short enough to fit one
FLOAT64_EXACT_INTEGER_LIMIT = 2**53

KeyTypes = Mapping[str, pa.DataType | None]  # the input columns that identify a row, each with its stored type if any


def compute_fingerprint(
    batch: Batch,
    id_column_names: Sequence[str],
    extra_columns: Collection[str],
    reference_fingerprint: str = CHECKSUM_FINGERPRINT_PREFIX,
) -> str:
    """Hash the content and options of `batch`, independently of row order, column order, file format and types.

    Args:
        batch: The batch to hash.
        id_column_names: The state's id columns.
        extra_columns: Columns of the rows to add that are not stored, and so are excluded.
        reference_fingerprint: A stored fingerprint that the result will be compared with, which selects the algorithm.
    """
    is_legacy = not reference_fingerprint.startswith(CHECKSUM_FINGERPRINT_PREFIX)
    hash_inputs: list[object] = []
    add_input = batch.add_input
    is_delta_feed = add_input is not None and (add_input.follows_delta or add_input.replaces_feed)
    for role in ("add", "delete", "add_columns"):
        batch_input = batch.nonempty_inputs.get(role)
        if role == "add" and is_delta_feed:
            hash_inputs.append("delta")  # A retry reads different changes from the table, or none.
        elif batch_input is None or (role == "add_columns" and batch.options.merge_schema):
            hash_inputs.append([])  # Merged columns are no longer new on a retry.
        else:
            key_types = _get_key_types(batch_input, id_column_names)
            column_names = _select_fingerprint_columns(batch_input, role, key_types, extra_columns)
            if is_legacy:
                hash_inputs.append(sorted(_compute_legacy_column_digests(batch_input, key_types, column_names)))
            else:
                hash_inputs.append(sorted(_compute_column_checksums(batch, batch_input, key_types, column_names)))
    hash_inputs += _list_fingerprint_options(batch.options, batch.is_snapshot and not is_delta_feed)
    digest = hashlib.sha256(json.dumps(hash_inputs).encode()).hexdigest()[:FINGERPRINT_HEX_DIGITS]
    return digest if is_legacy else CHECKSUM_FINGERPRINT_PREFIX + digest


def _list_fingerprint_options(options: BatchOptions, is_snapshot: bool) -> list[object]:
    """Return the `options` that affect the rows of a batch, and whether it `is_snapshot`.

    All but the first two are included only if set, so that fingerprints stored without them still match.
    """
    option_values: list[object] = [options.erase_labels, sorted(map(normalize_name, options.retire))]
    if is_snapshot or options.expire:
        option_values += [is_snapshot, normalize_name(options.expire or ""), options.before]
    option_values += sorted(options.rename)
    if options.reset_positions:
        option_values.append("reset_positions")
    return option_values


def _list_hashable_columns(batch_input: BatchInput) -> list[str]:
    """Return the names of the columns of `batch_input` that are neither nested nor binary."""
    return [column.name for column in batch_input.dataset.schema if get_canonical_type(column.type) is not None]


def _get_key_types(batch_input: BatchInput, id_column_names: Sequence[str]) -> KeyTypes:
    """Return the columns that identify a row of `batch_input`: its ids, and a feed's operation and order columns."""
    key_types = {
        batch_input.find_input_column(name, id_column_names): batch_input.read_spec.get_expected_type(name)
        for name in id_column_names
    }
    if batch_input.feed:
        key_types |= dict.fromkeys(batch_input.feed.columns)
    hashable_names = _list_hashable_columns(batch_input)
    return {name: data_type for name, data_type in key_types.items() if name and name in hashable_names}


def _select_fingerprint_columns(
    batch_input: BatchInput, role: str, key_types: KeyTypes, extra_columns: Collection[str]
) -> list[str]:
    """Return the columns of `batch_input` to hash: only the keys for deletes, and no `extra_columns` for added rows."""
    hashable_names = _list_hashable_columns(batch_input)
    if role == "delete":
        return [name for name in hashable_names if name in key_types]
    excluded_names = set(map(normalize_name, extra_columns)) if role == "add" else set()
    return [name for name in hashable_names if name in key_types or normalize_name(name) not in excluded_names]


def _cast_key_columns(table: pa.Table, key_types: KeyTypes) -> dict[str, ArrowColumn]:
    """Return the columns of `table`, with keys cast to `key_types` where possible, so that any format hashes alike."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name in table.column_names:
        if key_types.get(name) not in (None, STRING):
            columns[name] = try_cast(to_canonical_array(table[name]), key_types[name]) or table[name]
    return columns


def _compute_column_checksums(
    batch: Batch, batch_input: BatchInput, key_types: KeyTypes, column_names: Sequence[str]
) -> list[tuple[str, int]]:
    """Return the normalized name and the checksum of each of `column_names`, and cache them in `batch_input`."""
    cached_checksums = batch_input.column_checksums
    uncached_names = [name for name in column_names if name not in cached_checksums]
    if uncached_names:
        partitions = [partition for partition in batch_input.dataset.partitions if partition.row_count]
        compute_checksums = partial(_compute_partition_checksums, key_types, uncached_names)
        partition_checksums = batch.map_tasks(compute_checksums, partitions, "Reading the batch")
        total_checksums = np.stack(partition_checksums).sum(axis=0)
        cached_checksums.update(zip(uncached_names, map(int, total_checksums), strict=True))
    return [(normalize_name(name), cached_checksums[name]) for name in column_names]


def _compute_partition_checksums(key_types: KeyTypes, column_names: Sequence[str], partition: Partition) -> np.ndarray:
    """Return a checksum of each of `column_names` in `partition`.

    It is the sum, modulo 2**64, of a hash of each value with its row's keys, so it does not depend on row order.
    """
    table = partition.read(list(dict.fromkeys([*key_types, *column_names])))
    columns = _cast_key_columns(table, key_types)
    key_hashes = hash_rows([columns[name] for name in key_types], partition.row_count)
    checksums = [_mix_hashes(key_hashes, _encode_as_uint64(columns[name])).sum() for name in column_names]
    return np.array(checksums, np.uint64)


def hash_rows(columns: Sequence[ArrowColumn], row_count: int) -> np.ndarray:
    """Return a uint64 hash of each of the `row_count` rows of `columns`, which depends on values but not on types."""
    return reduce(_mix_hashes, map(_encode_as_uint64, columns), np.ones(row_count, np.uint64))


def _mix_hashes(hashes: np.ndarray, encoded_values: np.ndarray) -> np.ndarray:
    """Combine `hashes` with `encoded_values`, element by element, by xorshift-multiply rounds on uint64."""
    mixed = hashes ^ encoded_values
    for _ in range(HASH_MIX_ROUNDS):
        mixed ^= mixed >> HASH_ROUND_SHIFT
        mixed *= HASH_MULTIPLIER
    return mixed ^ (mixed >> HASH_FINAL_SHIFT)


def _encode_as_uint64(column: ArrowColumn) -> np.ndarray:
    """Encode each value of `column` as 64 bits, regardless of its type: 1.0, 1 and "1" have the same encoding."""
    if is_string_type(column.type):
        return _encode_strings_as_uint64(column)
    values = to_canonical_array(column)
    if pa.types.is_decimal(column.type) or pa.types.is_time(column.type):
        return _encode_strings_as_uint64(values.cast(STRING))
    if pa.types.is_temporal(values.type):
        values = _view_temporal_as_integers(values)
    floats = values.cast(pa.float64(), safe=False).fill_null(np.nan).to_numpy()
    float_bits = floats.view(np.uint64)
    if pa.types.is_integer(values.type):
        may_be_rounded = abs(floats) >= FLOAT64_EXACT_INTEGER_LIMIT
        if may_be_rounded.any():
            integer_bits = values.fill_null(0).to_numpy().astype(np.uint64)
            return np.where(may_be_rounded, integer_bits, float_bits)
    return float_bits


def _encode_strings_as_uint64(column: ArrowColumn) -> np.ndarray:
    """Encode each string in `column` as the integer that it represents, or else as its hash."""
    distinct_values, indices = factorize_column(column)
    is_integer = pc.match_substring_regex(distinct_values, CANONICAL_INTEGER_PATTERN)
    integer_strings = pc.if_else(is_integer, distinct_values, None)
    is_other_string = np.asarray(pc.and_(distinct_values.is_valid(), integer_strings.is_null()))
    integer_encodings = _encode_as_uint64(integer_strings.cast(pa.int64()))
    encodings = np.where(is_other_string, hash_values(distinct_values), integer_encodings)
    encodings_with_null = np.append(encodings, _encode_as_uint64(pa.nulls(1)))  # index -1 is null
    return encodings_with_null[indices.fill_null(-1).to_numpy()]


def _view_temporal_as_integers(values: pa.Array) -> pa.Array:
    return values.view(pa.int32() if pa.types.is_date(values.type) else pa.int64())


def _compute_legacy_column_digests(
    batch_input: BatchInput, key_types: KeyTypes, column_names: Sequence[str]
) -> list[tuple[str, str]]:
    """Return the normalized name and the 0.1.0 digest of each of `column_names` in `batch_input`.

    That digest hashes a column's values as strings, sorted by the first key column, so it loads the whole column.
    """

    def read_as_strings(name: str) -> pa.Array:
        columns = _cast_key_columns(collect_table(batch_input.dataset, [name]), key_types)
        return _cast_to_string(to_canonical_array(columns[name]))

    if key_types:
        first_key_name = next(iter(key_types))
        order = pc.sort_indices(read_as_strings(first_key_name))
    else:
        order = np.arange(batch_input.dataset.row_count)
    return [(normalize_name(name), _hash_string_sequence(read_as_strings(name).take(order))) for name in column_names]


def _cast_to_string(values: pa.Array) -> pa.Array:
    """Format `values` as strings for a legacy digest. Temporal values that have no safe cast become integers first."""
    strings = try_cast(values, STRING)
    if strings is not None:
        return strings
    if pa.types.is_boolean(values.type) or pa.types.is_decimal(values.type):
        return values.cast(STRING)
    return _view_temporal_as_integers(values).cast(STRING)


def _hash_string_sequence(strings: pa.Array) -> str:
    """Return the SHA-256 hex digest of the lengths of `strings` (-1 for null), followed by their bytes."""
    lengths = pc.binary_length(strings).fill_null(-1).to_numpy().astype("<i4")
    digest = hashlib.sha256(lengths.tobytes())
    single_list = pa.ListArray.from_arrays([0, len(strings) - strings.null_count], strings.drop_null())
    concatenated = pc.binary_join(single_list, "")[0]
    digest.update(concatenated.as_buffer())
    return digest.hexdigest()

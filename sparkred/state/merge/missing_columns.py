"""Reject rows that lack a stored column, and find the new column that is probably the same one, renamed."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import product

import numpy as np

from sparkred.errors import InputError, format_values
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Partition
from sparkred.state.data.rows import StoredRows, slice_segment_row_ids
from sparkred.state.merge.batch import Batch, BatchInput
from sparkred.state.merge.fingerprint import hash_rows
from sparkred.state.merge.partition_join import SKIPPED_ROW_ID, JoinResult
from sparkred.state.merge.schema_resolution import SchemaMapping

MAX_RENAME_CANDIDATES = 200
MAX_COMPARED_ROWS = 5000

type NamePair = tuple[str, str]  # a stored column that the batch lacks, and a new column of the batch
type MatchedRows = tuple[Partition, np.ndarray, Partition]  # a batch partition, indices into it, and their stored rows


def require_stored_columns(
    batch: Batch, schema_mapping: SchemaMapping, join_result: JoinResult, stored_rows: StoredRows
) -> None:
    """Raise InputError if `batch` writes rows that lack a stored column, unless it only relabels rows."""
    add_input = batch.nonempty_inputs.get("add")
    if add_input is None or schema_mapping.is_label_update:
        return
    input_columns = schema_mapping.input_columns["add"]
    absent_names = [name for name in schema_mapping.state_schema.types if name not in input_columns]
    target_row_ids = join_result.target_row_ids["add"]
    if not absent_names or (target_row_ids == SKIPPED_ROW_ID).all():
        return

    old_names = [name for name in absent_names if name in stored_rows.state_schema.types][:MAX_RENAME_CANDIDATES]
    new_names = batch.new_columns[:MAX_RENAME_CANDIDATES]
    if not old_names or not new_names:
        remedy = "Send every column, with nulls for unknown values, or only the id and the label to relabel rows."
    elif matched_rows := _find_matched_rows(add_input, target_row_ids, stored_rows):
        compare_columns = partial(_find_equal_columns, old_names, new_names)
        (agreements,) = batch.engine.map_tasks(compare_columns, [matched_rows], "Comparing columns")
        if agreements:
            remedy = f"New columns have the same values, so pass --rename {_format_renames(agreements)}."
        else:
            remedy = f"Its new columns {format_values(new_names)} have other values; --merge-schema stores them."
    else:
        renames = _format_renames(dict.fromkeys(product(old_names, new_names), 0.0))
        remedy = f"It has the new columns {format_values(new_names)}; if a column was renamed, pass --rename {renames}."
    raise InputError(
        f"{add_input.name} is missing the stored columns {format_values(absent_names)}. {remedy} "
        "To drop a column from the state, use --retire."
    )


def _find_matched_rows(
    add_input: BatchInput, target_row_ids: np.ndarray, stored_rows: StoredRows
) -> MatchedRows | None:
    """Return some rows of `add_input` whose `target_row_ids` are in one segment, or None if all of its ids are new."""
    for partition, first_row_index in add_input.partitions_with_offsets:
        partition_row_ids = target_row_ids[first_row_index : first_row_index + partition.row_count]
        order = np.argsort(partition_row_ids)
        sorted_row_ids = partition_row_ids[order]
        matches_by_segment = [slice_segment_row_ids(sorted_row_ids, segment) for segment in stored_rows.segments]
        row_ids = max(matches_by_segment, key=len, default=sorted_row_ids[:0])
        if len(row_ids):
            row_ids = row_ids[:: 1 + len(row_ids) // MAX_COMPARED_ROWS]
            (stored_partition,) = stored_rows.select_rows(row_ids)
            return partition, order[np.searchsorted(sorted_row_ids, row_ids)], stored_partition
    return None


def _find_equal_columns(
    old_names: Sequence[str], new_names: Sequence[str], matched_rows: MatchedRows
) -> dict[NamePair, float]:
    """Return the fraction of `matched_rows` on which each pair of columns agrees, for the pairs that are nearly equal.

    The batch may also change some values, so a pair only needs to be closer to equality than to chance, which is the
    fraction of the most frequent stored value.
    """
    batch_partition, row_indices, stored_partition = matched_rows
    row_count = len(row_indices)
    stored_table = stored_partition.read(old_names)
    batch_table = batch_partition.read(new_names).take(row_indices)
    new_hashes = np.stack([hash_rows([column], row_count) for column in batch_table.columns])
    agreements = {}
    for old_name in old_names:
        old_hashes = hash_rows([stored_table[old_name]], row_count)
        chance_fraction = np.unique_counts(old_hashes).counts.max() / row_count
        for new_name, fraction in zip(new_names, (new_hashes == old_hashes).mean(axis=1), strict=True):
            if fraction >= (1 + chance_fraction) / 2:
                agreements[old_name, new_name] = float(fraction)
    return agreements


def _format_renames(agreements: Mapping[NamePair, float]) -> str:
    """Pair the columns one to one, by their `agreements` and then by similar names, as a shell argument of --rename."""

    def rank_pair(name_pair: NamePair) -> tuple[float, float, NamePair]:
        old_name, new_name = map(normalize_name, name_pair)
        return -agreements[name_pair], -SequenceMatcher(a=old_name, b=new_name).ratio(), name_pair

    new_name_by_old: dict[str, str] = {}
    for old_name, new_name in sorted(agreements, key=rank_pair):
        if old_name not in new_name_by_old and new_name not in new_name_by_old.values():
            new_name_by_old[old_name] = new_name
    entries = [f"{old_name}={new_name}" for old_name, new_name in sorted(new_name_by_old.items())]
    csv_line = io.StringIO()
    csv.writer(csv_line, lineterminator="").writerow(entries)
    return shlex.quote(csv_line.getvalue())

"""Describe a table after a batch, and update its profile without changing attribute types or radii."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.io.column_names import get_name_sort_key
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import get_canonical_type, is_numeric_or_temporal
from sparkred.io.value_counts import FrequencyTable
from sparkred.options.columns import RadiusOptions
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.limits import check_category_count, check_class_count
from sparkred.preprocessing.profile import Profile, profile_table, sort_values
from sparkred.preprocessing.roles import ColumnRoles

PARTITIONS_PER_WORKER = 16  # per round of tasks; bounds the results that the driver keeps in memory
MAX_CATEGORICAL_NUMBER_COUNT = 2  # a column of numbers with more distinct values is inferred to be numeric


@dataclass(frozen=True)
class ChangeSet[Rows: (Dataset, EncodedTable)]:
    """The rows that a batch retains, removes and adds. All have the final columns, with the row ids last.

    Attributes:
        retained: The stored rows that the batch does not affect.
        removed: Deleted rows, and the old versions of replaced rows.
        added: Inserted rows, and the new versions of replaced rows.
    """

    retained: Rows
    removed: Rows
    added: Rows

    @property
    def final(self) -> Rows:
        """The table after the batch: the retained rows followed by the added rows."""
        return self.retained.concat_with(self.added)


def _scan_partition_values(
    value_columns: Sequence[str], column_names: Sequence[str], partition: Partition
) -> tuple[list[pa.Array], list[int]]:
    """Return the distinct values of each of `value_columns`, and the null count of each of `column_names`."""
    table = partition.read(column_names)
    distinct_values = [FrequencyTable.from_column(table[name]).values for name in value_columns]
    return distinct_values, [column.null_count for column in table.columns]


def _collect_values_and_null_counts(
    dataset: Dataset, value_columns: Sequence[str], column_names: Sequence[str], engine: Engine
) -> tuple[dict[str, pa.Array], dict[str, int]]:
    """Return the sorted distinct values of `value_columns`, a subset of `column_names`, and all null counts."""
    if not column_names:
        return {}, {}
    chunks_by_column = {
        name: [pa.nulls(0, get_canonical_type(dataset.schema.field(name).type))] for name in value_columns
    }
    null_counts = np.zeros(len(column_names), np.int64)
    tasks_per_round = PARTITIONS_PER_WORKER * engine.parallelism
    scan_partition = partial(_scan_partition_values, value_columns, column_names)
    partition_results = engine.map_in_batches(scan_partition, dataset.partitions, "Profiling", tasks_per_round)
    for partition_values, partition_null_counts in partition_results:
        null_counts += partition_null_counts
        for chunks, values in zip(chunks_by_column.values(), partition_values, strict=True):
            chunks.append(values)
            if len(chunks) > tasks_per_round:  # deduplicate periodically to bound memory
                chunks[:] = [pc.unique(pa.chunked_array(chunks))]
    distinct_values = {
        name: sort_values(pc.unique(pa.chunked_array(chunks)).drop_null()) for name, chunks in chunks_by_column.items()
    }
    return distinct_values, dict(zip(column_names, null_counts.tolist(), strict=True))


def refresh_profile(
    profile: Profile, final_rows: Dataset, removed_rows: Dataset, engine: Engine, skip_numeric: bool = False
) -> tuple[Profile, list[str]]:
    """Recompute the categories, classes and counts of `profile`, so that it encodes `final_rows` and `removed_rows`.

    Values that occur only in `removed_rows` get the last codes. Sampling depends on the codes, so deleted rows must
    not affect the codes of `final_rows`. If `skip_numeric`, numeric attributes are not read, and get no missing count.

    Returns:
        The new profile, and the names of the categorical columns of numbers that now have a third distinct value.
    """
    label_column = profile.label
    label_columns = [] if label_column is None else [label_column]
    categorical_columns = [attribute.name for attribute in profile.attributes if not attribute.numeric]
    value_columns = categorical_columns + label_columns
    column_names = value_columns if skip_numeric else profile.attribute_names + label_columns

    values, null_counts = _collect_values_and_null_counts(final_rows, value_columns, column_names, engine)
    newly_numeric_columns = [
        name
        for name in categorical_columns
        if is_numeric_or_temporal(values[name].type) and len(values[name]) > MAX_CATEGORICAL_NUMBER_COUNT
    ]
    removed_values_by_column, _ = _collect_values_and_null_counts(removed_rows, value_columns, column_names, engine)
    for name, removed_values in removed_values_by_column.items():
        if len(removed_values):
            values[name] = pc.unique(pa.chunked_array([values[name], removed_values]))
        if name == label_column:
            check_class_count(name, len(values[name]))
        else:
            check_category_count(name, len(values[name]))

    if label_column is None:
        classes = pa.nulls(0)
        labeled_row_count = 0
    else:
        classes = values.pop(label_column)
        labeled_row_count = final_rows.row_count - null_counts.pop(label_column)
    refreshed_profile = replace(
        profile, classes=classes, categories=values, missing_counts=null_counts, labeled_row_count=labeled_row_count
    )
    return refreshed_profile, newly_numeric_columns


def update_profile_columns(
    profile: Profile, roles: ColumnRoles, options: RadiusOptions, final_rows: Dataset, engine: Engine
) -> Profile:
    """Drop the columns of `profile` that `roles` no longer has, and profile new candidates on `final_rows`.

    A new numeric attribute gets the same `delta` as the existing ones.
    """
    current_columns = {*roles.candidates, *roles.left_out}
    attributes = [attribute for attribute in profile.attributes if attribute.name in current_columns]
    exclusion_reasons = {name: reason for name, reason in profile.exclusion_reasons.items() if name in current_columns}
    delta = profile.delta

    profiled_columns = {*profile.attribute_names, *exclusion_reasons}
    new_columns = [name for name in roles.candidates if name not in profiled_columns]
    if new_columns and final_rows.row_count:
        new_roles = replace(roles, candidates=new_columns, label=None)
        new_profile = profile_table(final_rows, new_roles, options, engine, delta=delta)
        attributes += new_profile.attributes
        attributes.sort(key=lambda attribute: get_name_sort_key(attribute.name))
        exclusion_reasons |= new_profile.exclusion_reasons
        if new_profile.delta is not None:
            delta = new_profile.delta
    return Profile(
        attributes, delta, exclusion_reasons, roles.label, treat_empty_rows_as_unlabeled=options.uses_neighborhoods
    )

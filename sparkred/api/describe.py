"""The public function `describe`."""

from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import ArrowColumn, is_numeric_or_temporal, to_canonical_array, to_float_array
from sparkred.options.base import NameList, PathOrUri
from sparkred.options.commands import DescribeCommand, InMemoryInput
from sparkred.preprocessing.profile import Profile, profile_table
from sparkred.preprocessing.target import count_rows_by_class
from sparkred.results.tables import MAX_EXAMPLE_VALUES, AttributeDescription, DescribeResult


@define_public_function(DescribeCommand)
def describe(
    data: PathOrUri | InMemoryInput,
    *,
    label: str | None = None,
    unlabelled: bool | None = None,
    id: str | NameList | None = None,
    group: str | None = None,
    weight: str | None = None,
    ignore: NameList = (),
    categorical: NameList = (),
    numeric: NameList | None = None,
    keep: NameList = (),
    scaling: str = "robust",
    delta: float | None = None,
    lambda_: float = 0.6,
    format: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    header: bool = False,
    skip_rows: int = 0,
    header_rows: int | None = None,
    sheet: str | int | None = None,
    missing: NameList | None = None,
    case: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | None = None,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> DescribeResult:
    """Show how `data` is interpreted: the type, missing values and radius of each attribute, and the excluded columns.

    `label` is optional. If it is passed, the rows of each class are counted too.

    Returns:
        A `DescribeResult`, whose `attributes` are in the order of the table's columns.

    Raises:
        InputError: An option or the table is invalid.
        StorageError: A file cannot be read.

    Examples:
        >>> import sparkred
        >>> result = sparkred.describe({"color": ["red", None, "blue"], "size": [0.5, 1.5, 4.0]})
        >>> [(attribute.name, attribute.type, attribute.missing) for attribute in result.attributes]
        [('color', 'categorical', 1), ('size', 'numeric', 0)]
    """
    return run_command(DescribeCommand, _run_describe, locals())


def _run_describe(command: DescribeCommand) -> DescribeResult:
    with open_context(command, command.data) as context:
        dataset, roles = context.open_input(command)
        profile = profile_table(dataset, roles, command, context.engine, allow_regression=True)
        class_counts = count_rows_by_class(dataset, str(roles.label), context.engine) if len(profile.classes) else {}
        return DescribeResult(
            dataset.row_count,
            roles.label,
            profile.labeled_row_count,
            class_counts,
            profile.delta,
            _describe_attributes(dataset, profile, context.engine),
            profile.exclusion_reasons,
            context.measure_timings(),
        )


def _describe_attributes(dataset: Dataset, profile: Profile, engine: Engine) -> list[AttributeDescription]:
    """Describe each attribute of `profile`, in column order. Its examples are its range or its first categories."""
    numeric_names = [attribute.name for attribute in profile.attributes if attribute.numeric]
    ranges = _compute_column_ranges(dataset, numeric_names, engine)
    descriptions = []
    for info in profile.to_attribute_infos():
        data_type = dataset.schema.field(info.name).type
        categories = profile.categories.get(info.name)
        descriptions.append(
            AttributeDescription(
                **vars(info),
                stored_as=str(getattr(data_type, "value_type", data_type)),
                categories=None if categories is None else len(categories),
                examples=ranges[info.name] if categories is None else categories[:MAX_EXAMPLE_VALUES].to_pylist(),
            )
        )
    return sorted(descriptions, key=lambda description: dataset.schema.get_field_index(description.name))


def _compute_column_ranges(dataset: Dataset, column_names: list[str], engine: Engine) -> dict[str, list[Any]]:
    """Return the exact `[minimum, maximum]` of each of `column_names`, in the column's own type."""
    partitions = dataset.partitions if column_names else []
    ranges_by_partition = engine.map_tasks(
        partial(_compute_partition_min_max, column_names), partitions, "Computing column ranges"
    )
    ranges_by_column = zip(*ranges_by_partition, strict=True)
    return {
        name: _compute_min_max(pa.concat_arrays(ranges)).to_pylist()
        for name, ranges in zip(column_names, ranges_by_column, strict=True)
    }


def _compute_partition_min_max(column_names: list[str], partition: Partition) -> list[pa.Array]:
    """Return the minimum and maximum of each of `column_names` in `partition`."""
    return [_compute_min_max(_to_ordered_array(column)) for column in partition.read(column_names).columns]


def _to_ordered_array(column: ArrowColumn) -> pa.Array:
    """Return `column` in its canonical type. Text that was declared numeric is converted to numbers."""
    array = to_canonical_array(column)
    return array if is_numeric_or_temporal(array.type) else to_canonical_array(pa.array(to_float_array(array)))


def _compute_min_max(array: pa.Array) -> pa.Array:
    """Return the minimum and maximum of `array` in its own type, or an empty array if every value is missing."""
    floats = pa.array(to_float_array(array), from_pandas=True)
    indices = [pc.index(floats, extreme).as_py() for extreme in pc.min_max(floats).values() if extreme.is_valid]
    return array.take(pa.array(indices, pa.int64()))

"""The last step of reading any table: apply the parts of each column's parse spec that its reader has not applied."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import override

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.casts import cast_to_nearest_float, find_first_invalid_value
from sparkred.io.dataset import HEAD_ROW_COUNT, Dataset, DerivedPartition, Partition, map_first_partition
from sparkred.io.formats.registry import VALUE_FORMAT_OPTIONS
from sparkred.io.read_spec import ColumnParseSpec, ReadSpec, format_missing_option
from sparkred.io.schema_merge import find_common_type
from sparkred.io.text.type_inference import (
    find_common_unit,
    normalize_strings,
    replace_null_sentinels,
    replace_null_tokens,
    try_parse_numeric_or_temporal,
)
from sparkred.io.types import (
    STRING,
    ArrowColumn,
    combine_chunks,
    factorize_column,
    get_canonical_type,
    get_value_type,
    is_numeric_or_temporal,
    is_string_type,
)

EPOCH_DAY_BOUNDS = (-719_162, 2_932_896)  # 0001-01-01 and 9999-12-31, in days since 1970-01-01
EPOCH_YEAR = 1970
DAYS_PER_400_YEARS = 146_097
TICKS_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000}
MAX_EXAMPLE_LENGTH = 60  # characters of a value that an error message shows


@dataclass(frozen=True)
class ColumnConverter:
    """A callable that applies `parse_spec` to a column, and converts it to `target_type`."""

    column_name: str
    parse_spec: ColumnParseSpec
    target_type: pa.DataType
    unit: str = ""  # stripped from strings before they are parsed as numbers
    rounds_decimals: bool = True  # see `ParsingPolicy`

    def __call__(self, column: ArrowColumn) -> ArrowColumn:
        """Convert `column`, and raise InputError for an unparsable string or a date that is out of range."""
        source_type = column.type
        if is_string_type(source_type):
            values, indices = factorize_column(column)
            if is_string_type(self.target_type):
                return self._convert_strings(values).take(indices)
            return self._parse_numeric_or_temporal(values).take(indices)
        if _is_uuid(source_type):
            raw_uuids = combine_chunks(column).storage.to_pylist()
            return pa.array([None if raw is None else str(uuid.UUID(bytes=raw)) for raw in raw_uuids], STRING)
        if pa.types.is_dictionary(source_type):
            column = column.cast(source_type.value_type)
        if pa.types.is_floating(self.target_type) and source_type != self.target_type and self.rounds_decimals:
            column = cast_to_nearest_float(column)
        column = column.cast(self.target_type, safe=False)
        column = replace_null_sentinels(column, self.parse_spec)
        if self.parse_spec.is_validated and _may_exceed_year_range(self.target_type):
            self._check_year_range(column)
        return column

    def _convert_strings(self, values: pa.Array) -> pa.Array:
        """Replace the explicit null tokens in `values` with null, and fold case if the parse spec requires it."""
        null_tokens = self.parse_spec.explicit_null_tokens
        if null_tokens:
            normalized_values, _ = replace_null_tokens(normalize_strings(values), null_tokens)
            values = pc.if_else(normalized_values.is_valid(), values, None)
        return pc.utf8_lower(values) if self.parse_spec.folds_case else values

    def _parse_numeric_or_temporal(self, values: pa.Array) -> pa.Array:
        """Parse the strings in `values` as `target_type`, or raise an InputError with an example that fails."""
        parsed = try_parse_numeric_or_temporal(values, self.parse_spec, self.unit)
        if parsed is not None:
            is_all_null = parsed.type == pa.null()
            if is_all_null or pa.types.is_temporal(parsed.type) == pa.types.is_temporal(self.target_type):
                return parsed.cast(self.target_type, safe=False)
        parse = partial(try_parse_numeric_or_temporal, unit=self.unit)
        example = str(find_first_invalid_value(values, self.parse_spec, parse))[:MAX_EXAMPLE_LENGTH]
        raise InputError(
            f"Column {self.column_name!r} must be numeric, but contains text such as {example!r}. Correct the value, "
            f"pass {format_missing_option([(self.column_name, example)])}, or specify its format with --decimal, "
            "--thousands or --date-format. To read the column as text, add it to --categorical."
        )

    def _check_year_range(self, column: ArrowColumn) -> None:
        """Raise InputError if `column` has a date or timestamp outside the years 1 to 9999."""
        if pa.types.is_date(self.target_type):
            ticks = column.cast(pa.date32()).cast(pa.int32())
            ticks_per_day = 1
        else:
            ticks = column.cast(pa.int64())
            ticks_per_day = TICKS_PER_DAY[self.target_type.unit]
        first_day, last_day = ((extreme.as_py() or 0) // ticks_per_day for extreme in pc.min_max(ticks).values())
        min_day, max_day = EPOCH_DAY_BOUNDS
        if first_day < min_day or last_day > max_day:
            invalid_day = first_day if first_day < min_day else last_day
            year = EPOCH_YEAR + invalid_day * 400 // DAYS_PER_400_YEARS
            raise InputError(
                f"Column {self.column_name!r} contains a date in about the year {year}, outside the supported years "
                "1 to 9999. Correct the value or set it to null, or exclude the column with --ignore."
            )


@dataclass(frozen=True)
class ConvertedPartition(DerivedPartition):
    """A partition that applies `converters`, which are keyed by column name, to the columns that it reads."""

    converters: Mapping[str, Callable[[ArrowColumn], ArrowColumn]]

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.parent.read(columns)
        if self.converters.keys().isdisjoint(columns):
            return table
        arrays = [
            self.converters[name](column) if name in self.converters else column
            for name, column in zip(columns, table.columns, strict=True)
        ]
        return pa.Table.from_arrays(arrays, list(columns))


def convert_dataset(dataset: Dataset, read_spec: ReadSpec, engine: Engine) -> Dataset:
    """Return `dataset` with each column converted lazily as `read_spec` requires.

    A column that already satisfies its parse spec gets no converter, and so costs nothing extra to read.
    """
    if read_spec.keeps_raw_text:
        return dataset
    inferred = dataset.read_options.get_inferred()
    if not dataset.has_inferred_types:  # strings in a typed table are assumed to follow the first table
        inferred = inferred or read_spec.options.get_inferred()
    read_spec = replace(read_spec, options=read_spec.options.apply_value_formats(inferred))
    parse_specs = read_spec.build_parse_specs(dataset.schema.names)
    source_types = list(zip(dataset.schema.names, dataset.schema.types, strict=True))
    converters: dict[str, ColumnConverter] = {}
    units = dict(dataset.units)
    for name, source_type in source_types:
        converter = _create_converter(dataset, name, source_type, parse_specs[name], read_spec, units, engine)
        if converter is not None:
            converters[name] = converter

    schema = pa.schema(
        (name, converters[name].target_type if name in converters else source_type)
        for name, source_type in source_types
    )
    partitions = dataset.partitions
    if converters:
        partitions = [ConvertedPartition(partition, converters) for partition in partitions]
    applicable_options = dataset.applicable_options
    if any(is_string_type(data_type) and parse_specs[name].is_numeric_or_temporal for name, data_type in source_types):
        applicable_options |= VALUE_FORMAT_OPTIONS
    empty_units = {name: "" for name, parse_spec in parse_specs.items() if parse_spec.is_numeric_or_temporal}
    return replace(
        dataset, schema=schema, partitions=partitions, units=empty_units | units, applicable_options=applicable_options
    )


def _create_converter(
    dataset: Dataset,
    name: str,
    source_type: pa.DataType,
    parse_spec: ColumnParseSpec,
    read_spec: ReadSpec,
    units: dict[str, str],
    engine: Engine,
) -> ColumnConverter | None:
    """Return the converter for the column `name` of `dataset`, or None if it needs none. Add its unit to `units`."""
    if dataset.has_inferred_types:
        if name not in units and not pa.types.is_timestamp(source_type):
            return None
        # The text reader has already applied these settings, except for null tokens in a column with a unit.
        explicit_null_tokens = parse_spec.explicit_null_tokens if name in dataset.units else frozenset()
        parse_spec = replace(
            parse_spec, folds_case=False, explicit_null_tokens=explicit_null_tokens, is_numeric_or_temporal=False
        )

    is_string = is_string_type(source_type)
    if is_string and name in units:
        target_type = pa.float64()
    elif is_string and parse_spec.is_numeric_or_temporal and dataset.row_count:
        target_type = _infer_numeric_or_temporal_type(dataset, name, parse_spec, read_spec, units, engine)
    elif read_spec.is_for_copy:
        target_type = source_type
    else:
        target_type = _get_comparison_type(source_type, parse_spec)

    folds_case = parse_spec.folds_case and read_spec.policy.folds_case_in_typed_input
    changes_strings = is_string and (parse_spec.explicit_null_tokens or folds_case)
    replaces_sentinels = parse_spec.explicit_null_tokens and _is_canonically_numeric_or_temporal(source_type)
    needs_year_check = _may_exceed_year_range(source_type) and not dataset.has_inferred_types
    if target_type == source_type and not (changes_strings or replaces_sentinels or needs_year_check):
        return None

    target_type = STRING if is_string_type(target_type) else get_value_type(target_type)
    is_validated = parse_spec.is_validated or read_spec.is_for_copy
    parse_spec = replace(parse_spec, folds_case=folds_case, is_validated=is_validated)
    return ColumnConverter(name, parse_spec, target_type, units.get(name, ""), read_spec.policy.rounds_decimals)


def _get_comparison_type(data_type: pa.DataType, parse_spec: ColumnParseSpec) -> pa.DataType:
    """Return the type to which a column of `data_type` is converted before its values are compared.

    An id keeps every digit. In other columns, fractional decimals become float64, and nanoseconds become microseconds.
    """
    if _is_uuid(data_type) and parse_spec.is_lossless:
        return STRING
    if parse_spec.is_id:
        return data_type
    value_type = get_value_type(data_type)
    if pa.types.is_decimal(value_type) and value_type.scale:
        return pa.float64()
    if pa.types.is_timestamp(value_type) and value_type.unit == "ns":
        return pa.timestamp("us", value_type.tz)
    return data_type


def _infer_numeric_or_temporal_type(
    dataset: Dataset, name: str, parse_spec: ColumnParseSpec, read_spec: ReadSpec, units: dict[str, str], engine: Engine
) -> pa.DataType:
    """Infer the type as which the string column `name` of `dataset` is parsed, and add its unit to `units`.

    A batch has the state's unit, and all its rows determine the type. In any other table, the first rows determine
    both.
    """
    if len(read_spec.expected_schema):
        units[name] = read_spec.units.get(read_spec.get_expected_name(name) or name, "")
        return _infer_type_from_all_rows(dataset, name, parse_spec, units[name], engine)
    head_values = map_first_partition(partial(_list_head_values, name), dataset, engine)
    normalized_values, _ = replace_null_tokens(normalize_strings(head_values), parse_spec.null_tokens | {""})
    unit = find_common_unit(normalized_values.drop_null().to_pylist())
    if unit:
        units[name] = unit
    parsed = try_parse_numeric_or_temporal(head_values, parse_spec, unit)
    if parsed is None or not pa.types.is_temporal(parsed.type):
        return pa.float64()
    return pa.timestamp("us", getattr(parsed.type, "tz", None))


def _list_head_values(name: str, partition: Partition) -> pa.Array:
    """Return the distinct values in the first `HEAD_ROW_COUNT` rows of the column `name` of `partition`."""
    values, _ = factorize_column(partition.read([name])[0][:HEAD_ROW_COUNT])
    return values


def _infer_type_from_all_rows(
    dataset: Dataset, name: str, parse_spec: ColumnParseSpec, unit: str, engine: Engine
) -> pa.DataType:
    """Return the type as which every partition of the string column `name` can be parsed, or else the string type.

    Strings that cannot be parsed are rejected later, when they are cast to the stored type.
    """

    def infer_partition_type(partition: Partition) -> pa.DataType:
        values, _ = factorize_column(partition.read([name])[0])
        parsed = try_parse_numeric_or_temporal(values, parse_spec, unit)
        return STRING if parsed is None else parsed.type

    partition_types = engine.map_small_tasks(infer_partition_type, dataset.partitions, "Inferring types")
    return find_common_type(partition_types) or STRING


def _is_canonically_numeric_or_temporal(data_type: pa.DataType) -> bool:
    canonical_type = get_canonical_type(data_type)
    return canonical_type is not None and is_numeric_or_temporal(canonical_type)


def _may_exceed_year_range(data_type: pa.DataType) -> bool:
    """Return whether `data_type` can represent a year outside 1 to 9999. Nanosecond timestamps cannot."""
    return bool(pa.types.is_date(data_type) or (pa.types.is_timestamp(data_type) and data_type.unit != "ns"))


def _is_uuid(data_type: pa.DataType) -> bool:
    return getattr(data_type, "extension_name", None) == "arrow.uuid"

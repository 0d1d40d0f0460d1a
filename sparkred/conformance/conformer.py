"""Convert the columns of a new table to the types, units, categories and null tokens of a fitted schema."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.booleans import convert_booleans
from sparkred.conformance.categories import CategoryMatcher
from sparkred.conformance.schema import FittedColumn, FittedSchema
from sparkred.conformance.variants import InputColumn, apply_value_mapping
from sparkred.engine.base import Engine
from sparkred.errors import ErrorCollector, InputError
from sparkred.io.casts import (
    cast_to_nearest_float,
    describe_data_type,
    find_first_invalid_value,
    get_type_family,
    try_cast,
)
from sparkred.io.column_names import find_column
from sparkred.io.conversion import MAX_EXAMPLE_LENGTH, ColumnConverter
from sparkred.io.dataset import Dataset, DerivedPartition
from sparkred.io.read_spec import ColumnParseSpec, ReadSpec, format_missing_option
from sparkred.io.reader import open_with_spec
from sparkred.io.text.type_inference import (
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
    to_canonical_array,
    to_float_array,
)
from sparkred.options.read import ReadOptions


def build_read_spec(schema: FittedSchema, options: ReadOptions, **spec_fields: Any) -> ReadSpec:
    """Return the spec that reads a new table with the types and units of `schema`, and other `spec_fields`."""
    return ReadSpec(
        options,
        expected_schema=pa.schema({name: column.data_type for name, column in schema.items()}),
        units={name: column.unit for name, column in schema.items() if column.unit is not None},
        **spec_fields,
    )


def _factorize_used_values(column: ArrowColumn) -> tuple[pa.Array, pa.Array]:
    """Return what `factorize_column` does, without the dictionary entries that no row has."""
    values, indices = factorize_column(column)
    if not pa.types.is_dictionary(column.type):
        return values, indices
    used_indices = pc.dictionary_encode(indices)
    return values.take(used_indices.dictionary), used_indices.indices


def _is_comparable(source_type: pa.DataType, fitted_type: pa.DataType) -> bool:
    """Return whether both types are numbers, local times, instants or durations, which compare without a cast."""
    is_same_family = get_type_family(source_type) == get_type_family(fitted_type)
    return is_same_family and is_numeric_or_temporal(source_type) and is_numeric_or_temporal(fitted_type)


@dataclass(frozen=True)
class ColumnConformer:
    """Conforms one column of a new table.

    Attributes:
        name: The column's fitted name.
        input_name: Its name in the new table.
        table_name: The name of the new table.
        fitted: The fitted column.
        parse_spec: The read options and null tokens of the column.
        is_text_file: Whether the new table is a text file.
        is_raw_text: Whether the text file's strings may be untrimmed, and still include its null tokens.
        observed_null_tokens: The default null tokens that the reader has replaced with null.
    """

    name: str
    input_name: str
    table_name: str
    fitted: FittedColumn
    parse_spec: ColumnParseSpec
    is_text_file: bool
    is_raw_text: bool
    observed_null_tokens: Collection[str]

    def conform_column(self, column: ArrowColumn) -> pa.Array:
        """Return `column` with the meaning that its values have in the fitted table.

        Text is dictionary-encoded. Numbers and times may have another type of the fitted type's family, so that a
        fraction in an integer column is not rounded.

        Raises:
            InputError: A value cannot be converted, or is ambiguous.
        """
        if column.type == pa.uuid():
            column = ColumnConverter(self.name, self.parse_spec, STRING)(column)
        source_type = get_canonical_type(column.type)
        if source_type is None:
            raise self._create_type_error("nested or binary data", "Correct the column.")
        if self.fitted.data_type == pa.null():  # no fitted value gives a meaning to any new one
            return to_canonical_array(column)
        if source_type != STRING and self.fitted.data_type != STRING:
            return self._conform_typed_values(combine_chunks(column))
        values, indices = _factorize_used_values(column)
        if self.fitted.data_type == STRING:
            return self._conform_categories(values).dictionary_encode().take(indices)
        return self._conform_typed_values(self._parse_strings(values)).take(indices)

    def count_unseen_rows(self, conformed: ArrowColumn) -> int:
        """Count the non-null values of `conformed` that are not among the fitted categories."""
        categories = self.fitted.categories
        assert categories is not None
        values, indices = factorize_column(conformed)
        if values.type == categories.type:
            is_seen = pc.is_in(values, categories)
        else:
            is_seen = pa.array(np.isin(to_float_array(values), to_float_array(categories)))
        return int(is_seen.take(indices).false_count)

    def get_conformed_type(self, source_type: pa.DataType) -> pa.DataType:
        """Return a type that represents whatever `conform_column` returns for a column of `source_type`."""
        fitted_type = self.fitted.data_type
        canonical_type = get_canonical_type(source_type) or fitted_type
        if fitted_type == pa.null():
            return canonical_type
        if canonical_type in (fitted_type, pa.null()) or not is_numeric_or_temporal(fitted_type):
            return fitted_type
        if pa.types.is_date(fitted_type):
            return pa.timestamp("us")
        return fitted_type if pa.types.is_temporal(fitted_type) else pa.float64()

    def _conform_categories(self, values: pa.Array) -> pa.Array:
        """Convert the distinct `values` to the fitted text categories."""
        strings = self._cast_to_fitted_type(values)
        explicit_tokens = self.parse_spec.explicit_null_tokens
        default_tokens = self.parse_spec.null_tokens - explicit_tokens
        observed_tokens = set(self.observed_null_tokens)
        if explicit_tokens:
            non_null_strings, _ = replace_null_tokens(normalize_strings(strings), explicit_tokens)
            strings = pc.if_else(non_null_strings.is_valid(), strings, None)
        if self.is_raw_text:
            strings, tokens = replace_null_tokens(normalize_strings(strings), default_tokens)
            observed_tokens |= tokens
        if self.fitted.categories is None:
            return strings
        # A text file's numbers and booleans are text like any other field.
        source_type = STRING if self.is_text_file else values.type
        column = InputColumn(self.name, self.table_name, strings, source_type, self.is_text_file, observed_tokens)
        matcher = CategoryMatcher(column, self.fitted, self.parse_spec.options.case, default_tokens)
        return apply_value_mapping(strings, matcher.match_values())

    def _parse_strings(self, strings: pa.Array) -> pa.Array:
        """Parse the distinct `strings` as the fitted numbers, times or booleans, without the fitted unit."""
        fitted_type = self.fitted.data_type
        if fitted_type == pa.bool_():
            return replace_null_tokens(normalize_strings(strings), self.parse_spec.null_tokens | {""})[0]
        parse = partial(try_parse_numeric_or_temporal, unit=self.fitted.unit or "")
        parsed = parse(strings, self.parse_spec)
        if parsed is not None:
            return parsed
        example = str(find_first_invalid_value(strings, self.parse_spec, parse))[:MAX_EXAMPLE_LENGTH]
        raise self._create_type_error(
            f"text such as {example!r}",
            "Correct the value, specify its format with --decimal, --thousands or --date-format, or pass "
            f"{format_missing_option([(self.input_name, example)])} if it means missing.",
        )

    def _conform_typed_values(self, values: pa.Array) -> pa.Array:
        """Convert `values` to the fitted numbers, times or booleans, and replace those that --missing names."""
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        values = replace_null_sentinels(values, self.parse_spec)
        is_printed_float32 = values.type == pa.float32() and self.fitted.is_float32 is False
        if is_printed_float32 or getattr(values.type, "scale", 0):
            values = cast_to_nearest_float(values)
        if pa.types.is_timestamp(values.type) and values.type.unit == "ns":
            values = values.cast(pa.timestamp("us", values.type.tz), safe=False)  # as when a table is fitted
        values = to_canonical_array(values)
        if not _is_comparable(values.type, self.fitted.data_type):
            return self._cast_to_fitted_type(values)
        if self.fitted.is_float32:  # 0.1 was fitted as 0.10000000149
            return values.cast(pa.float32(), safe=False).cast(pa.float64())
        return values

    def _cast_to_fitted_type(self, values: pa.Array) -> pa.Array:
        """Cast the canonical `values` to the fitted type, or raise InputError if that would change one."""
        fitted_type = self.fitted.data_type
        values = convert_booleans(values, fitted_type)
        converted = try_cast(values, fitted_type)
        if converted is not None:
            return converted
        example = str(find_first_invalid_value(values, fitted_type))[:MAX_EXAMPLE_LENGTH]
        raise self._create_type_error(
            f"{describe_data_type(values.type)} such as {example!r}", "Convert the column to the fitted type."
        )

    def _create_type_error(self, content: str, remedy: str) -> InputError:
        unit = f" with the unit {self.fitted.unit!r}" if self.fitted.unit else ""
        return InputError(
            f"Column {self.name!r} contained {describe_data_type(self.fitted.data_type)}{unit} in "
            f"{self.fitted.table_name}, but {self.table_name} contains {content}. {remedy}"
        )


@dataclass(frozen=True)
class TableConformer:
    """Conforms any rows of one new table. Tasks may receive it.

    Attributes:
        columns: The conformer of each fitted column, by fitted name.
    """

    columns: Mapping[str, ColumnConformer]

    @classmethod
    def from_dataset(cls, dataset: Dataset, schema: FittedSchema, options: ReadOptions, is_copy: bool = False) -> Self:
        """Prepare to conform the rows of `dataset` to `schema`, under the read `options`.

        `is_copy` says that `dataset` comes from `open_for_copy`, which may leave the fields of a text file unparsed.

        Raises:
            InputError: `dataset` lacks a column of `schema`.
        """
        input_names = dataset.schema.names
        # The number and date formats of the fitted table apply unless the reader inferred others from the new one.
        options = options.apply_value_formats(dataset.read_options.get_inferred())
        options = options.apply_value_formats(options.get_inferred())
        parse_specs = build_read_spec(schema, options).build_parse_specs(input_names)
        columns = {}
        for name, fitted in schema.items():
            input_name = find_column(name, input_names, "The fitted schema", by_position=False)
            columns[name] = ColumnConformer(
                name,
                input_name,
                dataset.name,
                fitted,
                parse_specs[input_name],
                is_text_file=dataset.has_inferred_types,
                is_raw_text=is_copy and dataset.has_inferred_types,
                observed_null_tokens=dataset.observed_null_tokens.get(input_name, ()),
            )
        return cls(columns)

    @property
    def input_names(self) -> list[str]:
        """The names in the new table of the fitted columns."""
        return [column.input_name for column in self.columns.values()]

    def conform_table(self, table: pa.Table) -> pa.Table:
        """Return the fitted columns of `table`, conformed and under their fitted names.

        Raises:
            InputError: Some values cannot be converted or are ambiguous. The message lists all such columns.
        """
        arrays = {}
        errors = ErrorCollector()
        for name, column in self.columns.items():
            with errors.catch_input_error(name):
                arrays[name] = column.conform_column(table[column.input_name])
        errors.raise_if_errors()
        return pa.table(arrays)

    def count_unseen_rows(self, conformed: pa.Table) -> dict[str, int]:
        """Count the rows of `conformed` with an unseen category, in each column whose categories are all known."""
        return {
            name: column.count_unseen_rows(conformed[name])
            for name, column in self.columns.items()
            if column.fitted.categories is not None and column.fitted.has_all_categories
        }


@dataclass(frozen=True)
class _ConformedPartition(DerivedPartition):
    """A partition whose fitted columns are conformed when they are read."""

    conformers: Mapping[str, ColumnConformer]  # by input name
    types: Mapping[str, pa.DataType]  # of the conformed columns, by input name

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.parent.read(columns)
        requested_conformers = {name: self.conformers[name] for name in columns if name in self.conformers}
        conformed = TableConformer(requested_conformers).conform_table(table)
        arrays = dict(zip(columns, table.columns, strict=True))
        for name, array in zip(conformed.column_names, conformed.columns, strict=True):
            has_declared_type = get_value_type(array.type) == self.types[name]
            arrays[name] = array if has_declared_type else array.cast(self.types[name], safe=False)
        return pa.table(arrays) if arrays else table


def conform_dataset(dataset: Dataset, schema: FittedSchema, options: ReadOptions) -> Dataset:
    """Return a lazy view of `dataset` in which each column of `schema` is conformed. No column is renamed.

    A numeric or temporal column whose type differs from the fitted one becomes float64 or a timestamp. A task that
    reads an ambiguous or invalid value raises InputError.

    Raises:
        InputError: `dataset` lacks a column of `schema`.
    """
    conformer = TableConformer.from_dataset(dataset, schema, options)
    conformers = {column.input_name: column for column in conformer.columns.values()}
    types = {name: column.get_conformed_type(dataset.schema.field(name).type) for name, column in conformers.items()}
    conformed_schema = pa.schema((field.name, types.get(field.name, field.type)) for field in dataset.schema)
    partitions = [_ConformedPartition(partition, conformers, types) for partition in dataset.partitions]
    return replace(dataset, schema=conformed_schema, partitions=partitions)


def open_conformed_dataset(
    data: Any, schema: FittedSchema, options: ReadOptions, engine: Engine, **spec_fields: Any
) -> Dataset:
    """Open `data` with the read `options` and further `spec_fields`, and return `conform_dataset` of it."""
    dataset = open_with_spec(data, build_read_spec(schema, options, **spec_fields), engine)
    return conform_dataset(dataset, schema, options)

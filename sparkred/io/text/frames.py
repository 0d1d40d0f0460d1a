"""Pass the string columns of a pandas DataFrame through the text reader, so that it gives the table of its CSV file."""

from dataclasses import dataclass, replace
from typing import Any, override

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, compute_max_partition_rows
from sparkred.io.files import InputFile
from sparkred.io.formats.registry import VALUE_FORMAT_OPTIONS, InputFormat
from sparkred.io.parsing_policy import UNCOMMON_NULL_TOKENS
from sparkred.io.read_spec import ReadSpec
from sparkred.io.text.reader import open_text_files
from sparkred.io.text.splits import TableSplit, TextFilePlan
from sparkred.io.types import STRING, is_string_type
from sparkred.storage.local import LocalStorage


@dataclass(frozen=True)
class _TableFormat(InputFormat):
    """A text format whose only file is `table`."""

    table: pa.Table = None

    @override
    def plan_splits(self, file: InputFile, *arguments: Any) -> TextFilePlan:
        max_rows = compute_max_partition_rows(self.table.num_columns)
        splits = [TableSplit(self.table.slice(start, max_rows)) for start in range(0, len(self.table), max_rows)]
        return TextFilePlan(file, self.table.column_names, TableSplit(self.table), splits)


def parse_string_columns(
    table: pa.Table, dataset: Dataset, read_spec: ReadSpec, engine: Engine
) -> tuple[pa.Table, Dataset]:
    """Return `table` with its validated string columns parsed, and `dataset` with their units and inferred options.

    The validation errors of the text reader are not raised: such a column stays text, as in any typed table.
    """
    columns = dict(zip(table.column_names, table.columns, strict=True))
    names = [
        name
        for name, parse_spec in read_spec.build_parse_specs(table.column_names).items()
        if columns[name].type in (STRING, pa.large_string()) and name not in dataset.long_text_sizes
        if parse_spec.is_validated and parse_spec.expected_type in (None, pa.float64())
    ]
    if not names:
        return table, dataset
    # The other columns stay as placeholders, because options may refer to a column by position.
    strings = dict.fromkeys(columns, pa.nulls(len(table))) | {name: columns[name].cast(STRING) for name in names}
    # `pandas.read_csv` converts the other default null tokens, so a string such as "NA" was kept on purpose.
    policy = replace(read_spec.policy, default_null_tokens=read_spec.policy.default_null_tokens & UNCOMMON_NULL_TOKENS)
    file = InputFile(LocalStorage(), "", dataset.name, size=0)
    text_format = _TableFormat((), "", is_text=True, table=pa.table(strings))
    text = open_text_files(file.name, [file], text_format, replace(read_spec, policy=policy), engine)
    inferred = dict(text.read_options.get_inferred())
    if tokens := UNCOMMON_NULL_TOKENS & set(map(str.lower, set().union(*text.observed_null_tokens.values()))):
        inferred["missing"] = sorted(tokens)  # so that they are missing in later typed tables too
    options = read_spec.options.apply_value_formats(inferred).replace_inferred(inferred)
    data_types = dict(zip(table.column_names, table.schema.types, strict=True))
    parsed_tables = [partition.read(names) for partition in text.partitions]
    for name in names:
        chunks = [chunk for parsed_table in parsed_tables for chunk in parsed_table[name].chunks]
        parsed = pa.chunked_array(
            [chunk.dictionary_encode() if is_string_type(chunk.type) else chunk for chunk in chunks]
        )
        # `pandas.read_csv` converts plain numbers, so those are strings on purpose.
        is_plain = parsed.null_count == columns[name].null_count and options.has_plain_numbers
        if parsed.type != pa.null() and not (is_plain and parsed.type in (pa.int64(), pa.float64())):
            columns[name] = parsed
            data_types[name] = text.schema.field(name).type
    return pa.table(columns), replace(
        dataset,
        schema=pa.schema(data_types),
        units=text.units,
        read_options=options,
        applicable_options=VALUE_FORMAT_OPTIONS,
    )

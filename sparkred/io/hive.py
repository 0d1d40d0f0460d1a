"""Hive-style partitioning, in which the directory `key=value` gives a column's value for all files in it."""

import json
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.types import STRING, get_value_type

type PartitionKey = tuple[str | None, ...]  # the values of the partition columns, as text

NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
PARTITION_TYPES_KEY = b"sparkred.partition_types"  # in the schema metadata of a data file
MAX_DIRECTORY_NAME_BYTES = 255
# Spark decodes each escaped byte as a character, so non-ASCII characters must stay unescaped.
ESCAPED_CHARACTER_PATTERN = re.compile(r"[^\w.\-\x80-\U0010ffff]", re.ASCII)
HIDDEN_PREFIX_PATTERN = re.compile(r"^[._]")  # readers skip such directories


def parse_partition_values(relative_path: str) -> dict[str, str | None]:
    """Parse the `key=value` directories in `relative_path`."""
    directories = relative_path.split("/")[:-1]
    pairs = (directory.split("=", 1) for directory in directories if "=" in directory)
    return {unquote(key): None if value == NULL_PARTITION_VALUE else unquote(value) for key, value in pairs}


def format_partition_directory(column_names: Sequence[str], key: PartitionKey) -> str:
    """Return the relative path, with a trailing slash unless it is empty, where `column_names` have the values `key`.

    Raises:
        InputError: A value would be read back as null, or is too long for a directory name.
    """
    path = ""
    for name, value in zip(column_names, key, strict=True):
        if value in ("", NULL_PARTITION_VALUE):
            raise InputError(
                f"The partition column {name!r} contains {value!r}, which would be read back as null. "
                f"To write it as null, pass --missing {f'{name}={value}'!r}."
            )
        escaped_name = HIDDEN_PREFIX_PATTERN.sub(_escape_match, ESCAPED_CHARACTER_PATTERN.sub(_escape_match, name))
        escaped_value = NULL_PARTITION_VALUE if value is None else ESCAPED_CHARACTER_PATTERN.sub(_escape_match, value)
        directory_name = f"{escaped_name}={escaped_value}"
        if len(directory_name.encode()) > MAX_DIRECTORY_NAME_BYTES:
            raise InputError(
                f"The partition column {name!r} has a value that does not fit in a directory name of "
                f"{MAX_DIRECTORY_NAME_BYTES} bytes. Pass another column as --partition-by."
            )
        path += f"{directory_name}/"
    return path


def _escape_match(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def group_rows_by_partition(table: pa.Table, column_names: Sequence[str]) -> Iterator[tuple[PartitionKey, np.ndarray]]:
    """Yield each distinct key that `column_names` have in `table`, with the indices of its rows."""
    keys = {f"key{index}": table[name].cast(STRING) for index, name in enumerate(column_names)}
    indexed_keys = pa.table({**keys, "row": np.arange(table.num_rows)})
    groups = indexed_keys.group_by(list(keys), use_threads=False).aggregate([("row", "list")])
    distinct_keys = zip(*(groups[name].to_pylist() for name in keys), strict=True)
    for key, row_indices in zip(distinct_keys, groups["row_list"], strict=True):
        yield key, row_indices.values.to_numpy()


def build_data_file_schema(schema: pa.Schema, partition_columns: Sequence[str]) -> pa.Schema:
    """Return `schema` without `partition_columns`, whose types it records because directory names have none."""
    type_names = {name: str(get_value_type(schema.field(name).type)) for name in partition_columns}
    metadata = {PARTITION_TYPES_KEY: json.dumps(type_names)} if type_names else None
    return pa.schema((field for field in schema if field.name not in partition_columns), metadata)


def read_partition_types(file_schemas: Sequence[pa.Schema]) -> dict[str, pa.DataType]:
    """Return the types of the partition columns, if all `file_schemas` record the same ones."""
    recorded, *others = {(schema.metadata or {}).get(PARTITION_TYPES_KEY, b"{}") for schema in file_schemas}
    return {} if others else {name: pa.type_for_alias(type_name) for name, type_name in json.loads(recorded).items()}

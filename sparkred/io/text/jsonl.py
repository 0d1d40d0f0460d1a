"""Read JSON Lines, or a JSON array of objects."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from types import NoneType
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from sparkred.errors import InputError
from sparkred.io.envelope import TOMBSTONE_EVENT, flatten_event
from sparkred.io.files import InputFile
from sparkred.io.read_spec import ReadSpec
from sparkred.io.text.patterns import JsonFloat
from sparkred.io.text.splits import TextFilePlan, compute_chunk_bytes, compute_split_ranges
from sparkred.io.text.type_inference import convert_python_values

MAX_KEY_COUNT = 20_000
MAX_KEY_SPARSITY_RATIO = 500  # distinct keys for each key of an average object
MAX_JSON_ARRAY_BYTES = 400 << 20
MAX_CHUNK_VALUES = 8_000_000
MAX_PYTHON_CHUNK_VALUES = MAX_CHUNK_VALUES // 8  # Python objects need more memory than Arrow values
FORMAT_SAMPLE_BYTES = 4 << 10
SCHEMA_SAMPLE_BYTES = 4 << 10
INT64_OVERFLOW_THRESHOLD = 2.0**63
JSON_DECODER = json.JSONDecoder(parse_float=JsonFloat)
KEY_PATTERN = re.compile(rb'"([^"]*)"\s*:')
PUNCTUATION_PATTERN = re.compile(r"\s*(\S)\s*")
ARRAY_END_PATTERN = re.compile(r"(\A\s*\[)?\s*\]\s*\Z")  # also matches a whole empty array
NULL_LINE_PATTERN = re.compile(rb"^null(?=\r?$)", re.MULTILINE)
ARROW_TYPE_BY_PYTHON_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset(): pa.string(),
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
}

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class JsonLinesSplit:
    """The lines of a JSON Lines file that start in `byte_range`."""

    file: InputFile
    read_spec: ReadSpec
    byte_range: tuple[int, int] | None = None  # None for the whole file

    def iter_chunks(self) -> Iterator[pa.Table]:
        """Yield the objects as tables. Each chunk is parsed with Arrow if possible, and otherwise with Python."""
        read_spec = self.read_spec
        with self.file.open_utf8(read_spec.options) as stream:
            # A byte range needs no line numbers: if it fails, the whole file is parsed again to report the error.
            line_offset = 0 if self.byte_range else _skip_lines(stream, read_spec.options.skip_rows)
            for chunk in self._iter_byte_chunks(stream):
                if not chunk.isascii():
                    chunk.decode()  # validates the encoding
                table = _try_parse_with_arrow(_replace_tombstones(chunk) if read_spec.envelopes else chunk, read_spec)
                if table is None:
                    yield from _iter_tables(self._iter_objects(chunk, line_offset), self.file, read_spec)
                else:
                    yield table
                if not self.byte_range:
                    line_offset += chunk.count(b"\n")

    def _iter_byte_chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        """Yield chunks of complete lines from `stream`.

        A byte range has the lines whose first byte is in (start, end]. The first range also has the line at offset 0.
        """
        chunk_bytes = compute_chunk_bytes()
        if not self.byte_range:
            while chunk := stream.read(chunk_bytes) + stream.readline():
                yield chunk
            return
        start, end = self.byte_range
        if start:
            stream.seek(start)
            stream.readline()
        while stream.tell() <= end:
            chunk = stream.read(min(end - stream.tell(), chunk_bytes)) + stream.readline()
            if not chunk:
                return
            yield chunk

    def _iter_objects(self, chunk: bytes, line_offset: int) -> Iterator[JsonObject]:
        """Decode each non-blank line of `chunk`, which follows `line_offset` lines of the file."""
        for line_number, line in enumerate(chunk.splitlines(), line_offset + 1):
            text = line.decode().strip()
            if not text:
                continue
            try:
                value = _flatten_value(JSON_DECODER.decode(text), self.read_spec)
            except ValueError, RecursionError:
                value = None
            if not isinstance(value, dict):
                raise InputError(
                    f"Line {line_number:,} of {self.file.name} is not a JSON object: {text[:80]!r}. "
                    "Write one object on each line, or one array of objects."
                )
            yield value


@dataclass(frozen=True)
class JsonArraySplit:
    """All objects of a file that consists of one JSON array."""

    file: InputFile
    read_spec: ReadSpec

    def iter_chunks(self) -> Iterator[pa.Table]:
        """Read the whole file into memory, and return an iterator over its objects as tables."""
        return _iter_tables(self._iter_objects(self._read_text()), self.file, self.read_spec)

    def _read_text(self) -> str:
        """Return the content of the file, or raise InputError if it exceeds `MAX_JSON_ARRAY_BYTES`."""
        with self.file.open_utf8(self.read_spec.options, limit_line_length=False) as stream:
            content = stream.read(MAX_JSON_ARRAY_BYTES + 1)
            if len(content) > MAX_JSON_ARRAY_BYTES:
                raise InputError(
                    f"{self.file.name} is a JSON array of more than {MAX_JSON_ARRAY_BYTES >> 20} MB, which is the "
                    "limit. Write it as JSON Lines, with one object on each line."
                )
            return content.decode()

    def _iter_objects(self, text: str) -> Iterator[JsonObject]:
        """Decode the elements of the array `text` lazily, because Python objects need ten times as much memory."""
        offset = 0
        expected_punctuation = "["
        try:
            while not ARRAY_END_PATTERN.match(text, offset):
                punctuation = PUNCTUATION_PATTERN.match(text, offset)
                if not punctuation or punctuation[1] != expected_punctuation:
                    raise json.JSONDecodeError("Expecting ',' or a final ']'", text, offset)
                element, offset = JSON_DECODER.raw_decode(text, punctuation.end())
                value = _flatten_value(element, self.read_spec)
                if not isinstance(value, dict):
                    raise InputError(f"{self.file.name} is not an array of objects. Write one object for each row.")
                yield value
                expected_punctuation = ","
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{self.file.name} is not valid JSON: {error}. Correct it, or export it again.") from error


def plan_json_splits(file: InputFile, read_spec: ReadSpec) -> TextFilePlan | None:
    """Detect whether `file` is a JSON array or JSON Lines, and divide the latter into splits for `read_spec`."""
    options = read_spec.options
    with file.open_utf8(options) as stream:
        sample = stream.read(FORMAT_SAMPLE_BYTES)
    if sample.lstrip().startswith(b"["):
        return TextFilePlan(file, column_names=None, whole_file_split=JsonArraySplit(file, read_spec))
    byte_ranges = [] if options.skip_rows else compute_split_ranges(file, options)
    splits = [JsonLinesSplit(file, read_spec, byte_range) for byte_range in byte_ranges]
    return TextFilePlan(file, column_names=None, whole_file_split=JsonLinesSplit(file, read_spec), splits=splits)


def check_key_count(file_name: str, key_count: int, max_key_count: int = MAX_KEY_COUNT) -> None:
    """Raise InputError if `key_count`, the number of distinct keys in `file_name`, exceeds `max_key_count`."""
    if key_count > max_key_count:
        raise InputError(
            f"The objects of {file_name} have more than {max_key_count:,} different keys. The limit is "
            f"{MAX_KEY_COUNT:,}, and {MAX_KEY_SPARSITY_RATIO:,} for each key of an average object. Each key becomes a "
            "column: if the keys contain data, such as ids, store that data as the values of one key."
        )


def _skip_lines(stream: IO[bytes], line_count: int) -> int:
    """Advance `stream` by up to `line_count` lines, and return the number that were skipped."""
    return sum(bool(stream.readline()) for _ in range(line_count))


def _flatten_value(value: Any, read_spec: ReadSpec) -> Any:
    """Flatten the decoded JSON `value` as a change event, if `read_spec` has envelopes."""
    return flatten_event(value, read_spec.envelopes) if read_spec.envelopes else value


def _replace_tombstones(chunk: bytes) -> bytes:
    """Replace each `null` line of `chunk` with an object, which Arrow can parse."""
    has_tombstone = chunk.startswith(b"null") or b"\nnull" in chunk
    return NULL_LINE_PATTERN.sub(json.dumps(TOMBSTONE_EVENT).encode(), chunk) if has_tombstone else chunk


def _try_parse_with_arrow(chunk: bytes, read_spec: ReadSpec) -> pa.Table | None:
    """Parse `chunk` with Arrow, in the types of its first lines. Return None if it needs Python's much slower parser.

    Arrow cannot read a nested value or a column of mixed types, keep the literal of a float that `read_spec` reads
    losslessly, or report the number of an invalid line.
    """
    try:
        schema = _infer_head_schema(chunk)
        try:
            table = _read_with_schema(chunk, schema, unexpected_field_behavior="error")
        except pa.ArrowInvalid as error:
            if "unexpected field" not in str(error) or _has_too_many_keys(chunk):
                return None
            table = _read_with_schema(chunk, schema, unexpected_field_behavior="infer")
    except ValueError, TypeError, KeyError, RecursionError, pa.ArrowException:
        return None

    parse_specs = read_spec.build_parse_specs(table.column_names)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type == pa.float64() and (parse_specs[name].is_lossless or _exceeds_int64(column)):
            return None
    supported_types = {pa.null(), *ARROW_TYPE_BY_PYTHON_TYPES.values()}
    return table if supported_types.issuperset(table.schema.types) else None


def _infer_head_schema(chunk: bytes) -> pa.Schema:
    """Infer a schema from the lines that start in the first `SCHEMA_SAMPLE_BYTES` of `chunk`.

    Raises:
        ValueError: If a line is not valid JSON.
        TypeError: If a line is not an object.
        KeyError: If a key has nested values, or values of incompatible types.
    """
    newline_offset = chunk.find(b"\n", SCHEMA_SAMPLE_BYTES)
    sample = chunk if newline_offset < 0 else chunk[: newline_offset + 1]
    python_types_by_key: dict[str, set[type]] = {}
    for line in sample.splitlines():
        if line.strip():
            for key, value in dict.items(json.loads(line)):  # the unbound method raises the TypeError
                python_types_by_key.setdefault(key, set()).add(type(value))
    return pa.schema(
        (key, ARROW_TYPE_BY_PYTHON_TYPES[frozenset(python_types - {NoneType})])
        for key, python_types in python_types_by_key.items()
    )


def _read_with_schema(chunk: bytes, schema: pa.Schema, unexpected_field_behavior: str) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(chunk),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=unexpected_field_behavior),
    )


def _has_too_many_keys(chunk: bytes) -> bool:
    """Return whether `chunk` has too many distinct keys for Arrow, which allocates a value for each in every row."""
    key_count = len(set(KEY_PATTERN.findall(chunk)))
    return key_count > MAX_KEY_SPARSITY_RATIO or key_count * chunk.count(b"\n") > MAX_CHUNK_VALUES


def _exceeds_int64(column: pa.ChunkedArray) -> bool:
    """Return whether the float `column` has a value outside int64, which may be an integer that Arrow has rounded."""
    max_magnitude = pc.max(pc.abs(column)).as_py() or 0
    return max_magnitude >= INT64_OVERFLOW_THRESHOLD


def _iter_tables(objects: Iterator[JsonObject], file: InputFile, read_spec: ReadSpec) -> Iterator[pa.Table]:
    """Group `objects` into tables of about `MAX_PYTHON_CHUNK_VALUES` values. Raise InputError on too many keys."""
    rows: list[JsonObject] = []
    seen_keys: set[str] = set()
    value_count = 0
    for object_count, json_object in enumerate(objects, 1):
        rows.append(json_object)
        seen_keys.update(json_object)
        value_count += len(json_object)
        mean_key_count = max(1, value_count // object_count)
        check_key_count(file.name, len(seen_keys), min(MAX_KEY_COUNT, MAX_KEY_SPARSITY_RATIO * mean_key_count))
        if len(rows) * len(seen_keys) > MAX_PYTHON_CHUNK_VALUES:
            yield _build_table(rows, read_spec)
            rows = []
    if rows:
        yield _build_table(rows, read_spec)


def _build_table(objects: list[JsonObject], read_spec: ReadSpec) -> pa.Table:
    """Convert `objects` to a table with one column for each key, in order of first occurrence."""
    column_names = list(dict.fromkeys(chain.from_iterable(objects)))
    columns = {}
    for name, parse_spec in read_spec.build_parse_specs(column_names).items():
        values = [json_object.get(name) for json_object in objects]
        python_types = set(map(type, values))
        if list in python_types or dict in python_types:
            columns[name] = _serialize_nested_values(values)
            continue
        if JsonFloat in python_types and not parse_spec.is_lossless:
            values = [float(value) if type(value) is JsonFloat else value for value in values]
        columns[name] = convert_python_values(values, parse_spec.options)
    return pa.table(columns)


def _serialize_nested_values(values: list[Any]) -> pa.Array:
    """Encode `values` as JSON in a binary array, so that their structure may differ between rows.

    Nested values are never attributes, so they need no Arrow type of their own.
    """
    return pa.array([None if value is None else json.dumps(value, default=str) for value in values], pa.binary())

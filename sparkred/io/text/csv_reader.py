"""Detect the dialect and header of a CSV file from its first lines, and read it in chunks of complete records."""

import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice, starmap
from typing import IO, NamedTuple

import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.files import MAX_LINE_BYTES, InputFile
from sparkred.io.read_spec import ReadSpec
from sparkred.io.text.csv_dialect import (
    CANDIDATE_DELIMITERS,
    CsvDialect,
    UnclosedQuoteError,
    detect_delimiter,
    iter_records,
)
from sparkred.io.text.csv_parser import CsvParser, EscapeStyleError, requires_backslash_escapes
from sparkred.io.text.header import MAX_HEAD_ROWS, MAX_HEAD_VALUES, detect_header, find_modal_field_count, is_blank_row
from sparkred.io.text.splits import TextFilePlan, compute_chunk_bytes, compute_split_ranges
from sparkred.options.read import ReadOptions

MIN_SNIFF_LINES = 3
MAX_SNIFF_LINES = 30
MAX_SNIFF_CHARACTERS = 100_000
MIN_CHARACTERS_PER_NUL = 20  # text with more NUL characters is binary, or is in an encoding such as UTF-16
MIN_HEAD_ROWS = 8
MAX_HEAD_LINES = 100 * MAX_HEAD_ROWS  # without a limit, an unclosed quote would consume the whole file
MAX_HEAD_CHARACTERS = 8 << 20
MAX_BOUNDARY_SEARCH_LINES = 1000
MAX_PARSER_THREADS = 4
MAX_LAST_CHUNK_RATIO = 1.5  # the last chunk of a split may be this much larger, to avoid a very small one after it
SPARK_PART_FILE_PATTERN = re.compile(r"(^|/)part-\d+-[^/]*c\d{3}\.csv[^/]*$")
EXCEL_DELIMITER_HINT_PATTERN = re.compile(r'"?sep=([!#-~\t])"?\s*')  # a first line such as "sep=;"


class _PendingChunk(NamedTuple):
    """A chunk that has been submitted to a parser thread."""

    data: bytes
    line_offset: int  # the number of lines before it
    future: Future[pa.Table]


class _HeadRecords(NamedTuple):
    """The first non-blank records of a file."""

    rows: list[list[str]]
    line_indices: list[int]  # for each row, the index of its first line in `lines`
    lines: list[str]  # all lines that were consumed


@dataclass(frozen=True)
class CsvSplit:
    """The records of a CSV file in `byte_range`, after both of its offsets are advanced to a record boundary."""

    file: InputFile
    parser: CsvParser
    options: ReadOptions
    header_line_count: int
    header_byte_count: int
    chunk_bytes: int
    max_thread_count: int
    byte_range: tuple[int, int] | None = None  # None for the whole file

    def iter_chunks(self) -> Iterator[pa.Table]:
        """Yield the records as tables of strings, in file order."""
        if self.byte_range or self.file.compression or self.file.size > self.chunk_bytes:
            yield from self._parse_on_threads()
            return
        with self.file.open_utf8(self.options) as stream:  # a small file is parsed faster than a thread starts
            if data := stream.read()[self.header_byte_count :]:
                yield self.parser.parse_chunk(data, self.header_line_count)

    def _parse_on_threads(self) -> Iterator[pa.Table]:
        """Implement `iter_chunks` with parser threads, while this thread reads the next chunks."""
        # A compressed or transcoded file has only one task, so that task parses several chunks in parallel.
        thread_count = 1 if self.byte_range else min(self.max_thread_count, pa.cpu_count(), MAX_PARSER_THREADS)
        max_chunk_bytes = self.chunk_bytes + MAX_LINE_BYTES
        with self.file.open_utf8(self.options) as stream, ThreadPoolExecutor(thread_count) as pool:

            def submit_chunk(data: bytes, line_offset: int) -> _PendingChunk:
                return _PendingChunk(data, line_offset, pool.submit(self.parser.parse_chunk, data, line_offset))

            submissions = starmap(submit_chunk, self._iter_byte_chunks(stream))  # lazy, which bounds the memory
            pending = deque(islice(submissions, thread_count))
            while pending:
                chunk = _pop_and_refill(pending, submissions)
                ends_inside_quotes = isinstance(chunk.future.exception(), UnclosedQuoteError)
                if ends_inside_quotes and pending and len(chunk.data) <= max_chunk_bytes:
                    merged_data = self._merge_until_quote(chunk, pending, submissions, max_chunk_bytes)
                    pending.appendleft(submit_chunk(merged_data, chunk.line_offset))
                else:
                    yield chunk.future.result()

    def _merge_until_quote(
        self, chunk: _PendingChunk, pending: deque[_PendingChunk], submissions: Iterator[_PendingChunk], max_bytes: int
    ) -> bytes:
        """Join `chunk`, which ends inside a quoted field, with the next chunks, up to the first that contains a quote.

        The chunks are removed from `pending`, which is refilled from `submissions`. Raise InputError if the split
        ends, or the size exceeds `max_bytes`, before there is a quote that could close the field.
        """
        quote = self.parser.dialect.quote.encode()
        parts = [chunk.data]
        byte_count = len(chunk.data)
        while pending and byte_count <= max_bytes:
            next_data = _pop_and_refill(pending, submissions).data
            parts.append(next_data)
            byte_count += len(next_data)
            if quote in next_data:
                return b"".join(parts)
        message = str(chunk.future.exception())
        if byte_count > max_bytes:
            message += f" The limit for a field is {MAX_LINE_BYTES >> 20} MB."
        raise InputError(message)

    def _iter_byte_chunks(self, stream: IO[bytes]) -> Iterator[tuple[bytes, int]]:
        """Yield chunks of `stream` that probably end at a record boundary, each with the number of lines before it."""
        stream.read(self.header_byte_count)
        remaining_bytes = self._seek_split_start(stream, *self.byte_range) if self.byte_range else sys.maxsize
        chunk_bytes = self.chunk_bytes
        line_offset = self.header_line_count
        while True:
            is_last_chunk = remaining_bytes < MAX_LAST_CHUNK_RATIO * chunk_bytes
            chunk = stream.read(remaining_bytes if is_last_chunk else chunk_bytes)
            if not chunk:
                return
            if len(chunk) == chunk_bytes < remaining_bytes:
                chunk = (chunk + _read_to_record_end(stream, chunk, self.parser.dialect))[:remaining_bytes]
            yield chunk, line_offset
            remaining_bytes -= len(chunk)
            # A byte range needs no line numbers: if it fails, the whole file is parsed again to report the error.
            if not self.byte_range:
                line_offset += chunk.count(b"\n")

    def _seek_split_start(self, stream: IO[bytes], start: int, end: int) -> int:
        """Seek `stream` to the record boundary after `start`, and return the byte count up to the one after `end`.

        `stream` must be at the end of the header. Adjacent splits compute the same boundary from their shared offset.
        """
        header_end = stream.tell()
        boundaries = []
        for offset in (start, end):
            stream.seek(min(max(offset, header_end), self.file.size))
            if offset > header_end:
                self._skip_to_record_boundary(stream)
            boundaries.append(stream.tell())
        split_start, split_end = boundaries
        stream.seek(split_start)
        return split_end - split_start

    def _skip_to_record_boundary(self, stream: IO[bytes]) -> None:
        """Advance `stream` past the next line that looks like a complete record.

        If that line is inside a quoted field, parsing the preceding split fails.
        """
        stream.readline()  # may be a partial line
        dialect = self.parser.dialect
        delimiter = dialect.delimiter.encode()
        min_delimiter_count = len(self.parser.column_names) - 1
        for line in islice(iter(stream.readline, b""), MAX_BOUNDARY_SEARCH_LINES):
            has_balanced_quotes = _count_unescaped_quotes(line, dialect) % 2 == 0
            if has_balanced_quotes and line.count(delimiter) >= min_delimiter_count:
                return

    def find_line_number(self, row_number: int) -> int:
        """Scan the file for the line on which the data row `row_number` starts. Both numbers are 1-based."""
        row_index = row_number - 1
        with self.file.open_text(self.options) as lines:
            records = iter_records(islice(lines, self.header_line_count, None), self.parser.dialect)
            record = next(islice(records, row_index, None), None)
        line_index = row_index if record is None else record[0]
        return self.header_line_count + line_index + 1


def _pop_and_refill(pending: deque[_PendingChunk], submissions: Iterator[_PendingChunk]) -> _PendingChunk:
    """Remove and return the first chunk of `pending`, and append the next of `submissions`, if any."""
    chunk = pending.popleft()
    pending.extend(islice(submissions, 1))
    return chunk


def _count_unescaped_quotes(text: bytes, dialect: CsvDialect) -> int:
    """Count the quotes in `text`, except those that a backslash escapes in `dialect`."""
    quote = dialect.quote.encode()
    if quote not in text:
        return 0
    escaped_count = text.replace(b"\\\\", b"").count(b"\\" + quote) if dialect.backslash_escapes else 0
    return text.count(quote) - escaped_count


def _read_to_record_end(stream: IO[bytes], chunk: bytes, dialect: CsvDialect) -> bytes:
    """Read the bytes of `stream` that follow `chunk`, up to the first line end at which the quotes are balanced."""
    quote_count = _count_unescaped_quotes(chunk, dialect)
    lines = []
    for line in _limit_lines(iter(stream.readline, b""), MAX_BOUNDARY_SEARCH_LINES):
        lines.append(line)
        quote_count += _count_unescaped_quotes(line, dialect)
        if quote_count % 2 == 0:
            break
    return b"".join(lines)


def _limit_lines[Line: (bytes, str)](lines: Iterator[Line], max_line_count: int) -> Iterator[Line]:
    """Yield up to `max_line_count` of `lines`. After `MIN_SNIFF_LINES`, also stop at `MAX_HEAD_CHARACTERS` in total."""
    total_length = 0
    for line_count, line in enumerate(islice(lines, max_line_count), 1):
        yield line
        total_length += len(line)
        if total_length > MAX_HEAD_CHARACTERS and line_count >= MIN_SNIFF_LINES:
            return


def plan_csv_splits(file: InputFile, read_spec: ReadSpec) -> TextFilePlan | None:
    """Detect the dialect and column names of `file` under `read_spec`, and divide it into splits.

    Return None if the file has no rows, not even a header.
    """
    options = read_spec.options
    skipped_lines, dialect, head = _read_head(file, read_spec)
    rows = head.rows
    if not rows:
        return None
    file_line_indices = [len(skipped_lines) + line_index for line_index in head.line_indices]
    if options.quote is None and read_spec.policy.rejects_ambiguous_text:
        _reject_single_quotes(file, rows, last_line_number=file_line_indices[-1] + 1)

    modal_field_count = find_modal_field_count(rows[1:] or rows)
    if _has_row_names(head, modal_field_count) and not options.no_header:
        rows[0].insert(0, "")
    header = detect_header(file.name, rows, file_line_indices, _compute_record_indices(head), read_spec)
    data_rows = rows[header.row_count :]
    if not data_rows and any("\n" in name for name in header.column_names):
        raise InputError(f"The header of {file.name} opens a quote that is never closed. Close the quote.")

    column_count = len(header.column_names)
    are_extra_fields_blank = all(is_blank_row(row[column_count:]) for row in data_rows)
    field_count = max(modal_field_count, column_count) if are_extra_fields_blank else column_count
    is_escape_style_inferred = read_spec.backslash_escapes is None
    parser = CsvParser(file.name, header.column_names, field_count, dialect, is_escape_style_inferred)

    data_start_index = head.line_indices[header.row_count] if data_rows else len(head.lines)
    header_lines = skipped_lines + head.lines[:data_start_index]
    header_byte_count = len("".join(header_lines).encode())
    chunk_bytes = compute_chunk_bytes(field_count, read_spec.task_memory_bytes)
    whole_file_split = CsvSplit(
        file, parser, options, len(header_lines), header_byte_count, chunk_bytes, read_spec.threads_per_file
    )
    byte_ranges = compute_split_ranges(file, options, field_count)
    splits = [replace(whole_file_split, byte_range=byte_range) for byte_range in byte_ranges]
    return TextFilePlan(file, header.column_names, whole_file_split, splits, header.unnamed_columns)


def _read_head(file: InputFile, read_spec: ReadSpec) -> tuple[list[str], CsvDialect, _HeadRecords]:
    """Read the start of `file`, and return the lines skipped before the table, the dialect and the first records."""
    options = read_spec.options
    with file.open_text(options) as stream:
        skipped_lines = list(islice(stream, options.skip_rows))
        sample_lines = list(_limit_lines(stream, MAX_SNIFF_LINES))
        sample_text = "".join(sample_lines)
        if sample_text.count("\0") > len(sample_text) // MIN_CHARACTERS_PER_NUL:
            raise file.create_encoding_error(options)
        declared_delimiter = None
        if sample_lines and (hint := EXCEL_DELIMITER_HINT_PATTERN.fullmatch(sample_lines[0])):
            declared_delimiter = hint[1]
            skipped_lines.append(sample_lines.pop(0))
        dialect = _detect_dialect(file, sample_lines, declared_delimiter, read_spec)
        return skipped_lines, dialect, _read_head_records(chain(sample_lines, stream), dialect)


def _detect_dialect(
    file: InputFile, sample_lines: list[str], declared_delimiter: str | None, read_spec: ReadSpec
) -> CsvDialect:
    """Return the dialect of `file`, from the options of `read_spec`, or else from its first lines, `sample_lines`.

    `declared_delimiter` is that of a "sep=" line. Raise EscapeStyleError if the lines require backslash escapes.
    """
    options = read_spec.options
    sample_text = "".join(sample_lines)
    dialect = CsvDialect(",", options.quote or '"', read_spec.backslash_escapes or False)
    if read_spec.backslash_escapes is None:
        for candidate in CANDIDATE_DELIMITERS + " ":
            candidate_dialect = replace(dialect, delimiter=candidate)
            if candidate in sample_text and requires_backslash_escapes(sample_text.encode(), candidate_dialect):
                raise EscapeStyleError(True)
        # Spark writes backslash escapes by default.
        dialect = replace(dialect, backslash_escapes=bool(SPARK_PART_FILE_PATTERN.search(file.path)))

    is_tsv_format = (options.format or "").lower() == "tsv"
    delimiter = options.delimiter_char or ("\t" if is_tsv_format else declared_delimiter)
    if delimiter:
        return replace(dialect, delimiter=delimiter)
    if len(expected_names := read_spec.expected_schema.names) == 1 and sample_lines:
        header_line = next((line for line in sample_lines if expected_names[0] in line), sample_lines[0])
        if not any(candidate in header_line for candidate in CANDIDATE_DELIMITERS):
            return dialect  # a list of ids, in which a space is not a delimiter
    line_count = max(MIN_SNIFF_LINES, MAX_SNIFF_CHARACTERS * len(sample_lines) // (len(sample_text) + 1))
    return replace(dialect, delimiter=detect_delimiter(sample_lines[:line_count], file.suffix, dialect))


def _reject_single_quotes(file: InputFile, rows: Sequence[Sequence[str]], last_line_number: int) -> None:
    """Raise InputError if each of `rows` after the header has a field in single quotes.

    The message shows a field of the last row, which starts on `last_line_number` of `file`.
    """

    def find_quoted_field(row: Sequence[str]) -> str | None:
        for field in row:
            if len(field) > 1 and field.startswith("'") and field.rstrip().endswith("'"):
                return field
        return None

    example = find_quoted_field(rows[-1])
    if example and all(find_quoted_field(row) for row in rows[1:]):
        raise InputError(
            f"{file.name} has fields in single quotes, such as {example[:60]} in line {last_line_number:,}. "
            """Add --quote "'" to remove the quotes, or --quote '"' if they are part of the values."""
        )


def _read_head_records(lines: Iterator[str], dialect: CsvDialect) -> _HeadRecords:
    """Parse up to `MAX_HEAD_ROWS` records from `lines` in `dialect`, and fewer if they have many fields."""
    consumed_lines: list[str] = []

    def iter_and_record_lines() -> Iterator[str]:
        for line in _limit_lines(lines, MAX_HEAD_LINES):
            consumed_lines.append(line)
            yield line

    rows = []
    line_indices = []
    value_count = 0
    for line_index, row in islice(iter_records(iter_and_record_lines(), dialect), MAX_HEAD_ROWS):
        rows.append(row)
        line_indices.append(line_index)
        value_count += len(row)
        if value_count > MAX_HEAD_VALUES and len(rows) > MIN_HEAD_ROWS:
            break
    return _HeadRecords(rows, line_indices, consumed_lines)


def _compute_record_indices(head: _HeadRecords) -> list[int]:
    """Return the index of each row of `head`, where a blank line or a multiline record counts as one record."""
    record_indices = []
    embedded_newline_count = 0
    for line_index, row in zip(head.line_indices, head.rows, strict=True):
        record_indices.append(line_index - embedded_newline_count)
        embedded_newline_count += "".join(row).count("\n")
    return record_indices


def _has_row_names(head: _HeadRecords, field_count: int) -> bool:
    """Return whether `head`, whose data rows have `field_count` fields, is in the format of R's `write.table`.

    In that format each row starts with a unique quoted name, for which the header has no field.
    """
    header_row, *data_rows = head.rows
    return (
        len(header_row) == field_count - 1
        and all(head.lines[line_index].startswith('"') for line_index in head.line_indices[:2])
        and len({row[0] for row in data_rows}) == len(data_rows)
        and not is_blank_row([row[-1] for row in data_rows])  # otherwise the extra field is a trailing delimiter
    )

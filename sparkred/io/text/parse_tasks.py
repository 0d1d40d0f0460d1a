"""Divide text files among tasks, and parse the columns of each task's rows.

Parsing a column has a fixed cost for each chunk, so consecutive small files share a task, and are parsed as one chunk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.errors import InputError
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import LONG_TEXT_THRESHOLD_BYTES, pack_into_ranges
from sparkred.io.partition_cache import CachePartition, cache_batches
from sparkred.io.read_spec import ColumnParseSpec, ReadSpec
from sparkred.io.text.column_checks import VALUE_SAMPLE_SIZE
from sparkred.io.text.patterns import ISO_DATE_PATTERN
from sparkred.io.text.splits import TextFilePlan, TextSplit, compute_chunk_bytes
from sparkred.io.text.type_inference import STRING_TYPES, encode_raw_column, parse_column
from sparkred.io.text.validation import ParsedChunk
from sparkred.io.text.value_formats import find_value_formats
from sparkred.io.types import DICTIONARY_STRING, STRING
from sparkred.io.value_counts import FrequencyTable
from sparkred.options.read import ReadOptions

MAX_COUNTED_VALUES = 20_000
MAX_COUNTED_VALUE_BYTES = 1 << 16
SMALL_FILE_TASK_COUNT = 32  # the number of tasks for small files, unless that gives each too few or too many bytes
MIN_SMALL_FILE_TASK_BYTES = 256 << 10

type RawChunks = Sequence[tuple[TextFilePlan, pa.Table]]  # unparsed tables with one schema, each with its file


@dataclass(frozen=True)
class ParseTask:
    """The input of a task that parses one split of a file, or several small files.

    Attributes:
        file_splits: The rows to parse, each with the plan of their file.
        string_columns: The normalized names of the columns to read as strings, without type inference.
        is_speculative: Whether the split's boundaries are unconfirmed. If so, the task returns None instead of raising
            InputError, because a wrong boundary may be the cause.
    """

    file_splits: Sequence[tuple[TextFilePlan, TextSplit]]
    string_columns: frozenset[str] = frozenset()
    is_speculative: bool = False

    @property
    def file_plan(self) -> TextFilePlan:
        """The plan of the first file. The others declare the same types and null tokens."""
        return self.file_splits[0][0]


def create_parse_tasks(file_plans: Sequence[TextFilePlan]) -> list[ParseTask]:
    """Return, in file order, a task for each split of `file_plans`, and tasks that share the files without splits."""
    total_bytes = sum(plan.file.size for plan in file_plans)
    task_bytes = min(max(total_bytes // SMALL_FILE_TASK_COUNT, MIN_SMALL_FILE_TASK_BYTES), compute_chunk_bytes())
    tasks = []
    for (has_splits, *_), plan_group in groupby(
        file_plans, lambda plan: (bool(plan.splits), plan.data_types, plan.null_tokens)
    ):
        plans = list(plan_group)
        if has_splits:
            for plan in plans:
                task_plan = replace(plan, splits=())  # otherwise every task would be serialized with all splits
                tasks += [ParseTask([(task_plan, split)], is_speculative=True) for split in plan.splits]
        else:
            for indices in pack_into_ranges([plan.file.size for plan in plans], task_bytes):
                tasks.append(ParseTask([(plans[index], plans[index].whole_file_split) for index in indices]))
    return tasks


def run_parse_task(read_spec: ReadSpec, cache_partition: CachePartition, task: ParseTask) -> list[ParsedChunk] | None:
    """Parse `task`, and store its rows with `cache_partition`. Return None if a speculative task fails."""

    @cache
    def get_parse_specs(column_names: tuple[str, ...]) -> list[ColumnParseSpec]:
        parse_specs = read_spec.build_parse_specs(column_names)
        return [_adapt_parse_spec(parse_spec, name, task) for name, parse_spec in parse_specs.items()]

    chunks = []
    try:
        for raw_chunks in _group_raw_chunks(task):
            parse_specs = get_parse_specs(tuple(raw_chunks[0][1].column_names))
            chunks += _parse_chunks(raw_chunks, parse_specs, task, read_spec, cache_partition)
    except InputError:
        if task.is_speculative:
            return None
        raise
    return chunks


def _group_raw_chunks(task: ParseTask) -> Iterator[RawChunks]:
    """Read the splits of `task`, and group consecutive tables that have one schema until they fill a chunk."""
    group: list[tuple[TextFilePlan, pa.Table]] = []
    group_bytes = 0
    for file_plan, split in task.file_splits:
        for raw_table in split.iter_chunks():
            if group and raw_table.schema != group[0][1].schema:
                yield group
                group = []
                group_bytes = 0
            group.append((file_plan, raw_table))
            group_bytes += raw_table.get_total_buffer_size()
            if group_bytes >= compute_chunk_bytes() or len(task.file_splits) == 1:
                yield group
                group = []
                group_bytes = 0
    if group:
        yield group


def _adapt_parse_spec(parse_spec: ColumnParseSpec, column_name: str, task: ParseTask) -> ColumnParseSpec:
    """Apply the null tokens and types that the file declares, and `task.string_columns`, to `parse_spec`."""
    file_plan = task.file_plan
    uses_default_null_tokens = parse_spec.null_tokens != parse_spec.explicit_null_tokens
    if file_plan.null_tokens is not None and uses_default_null_tokens:
        parse_spec = replace(parse_spec, null_tokens=file_plan.null_tokens | parse_spec.explicit_null_tokens)
    if file_plan.data_types:
        parse_spec = replace(parse_spec, infers_format=False)
    is_string_column = bool(task.string_columns) and normalize_name(column_name) in task.string_columns
    if parse_spec.expected_type == STRING or is_string_column:
        return replace(parse_spec, expected_type=STRING)
    if column_name in file_plan.data_types:
        # A format that declares types also defines its number and date literals, so the read options do not apply.
        return replace(parse_spec, expected_type=file_plan.data_types[column_name], options=ReadOptions())
    return parse_spec


def _parse_chunks(
    raw_chunks: RawChunks,
    parse_specs: Sequence[ColumnParseSpec],
    task: ParseTask,
    read_spec: ReadSpec,
    cache_partition: CachePartition,
) -> list[ParsedChunk]:
    """Parse each column of `raw_chunks` by its entry in `parse_specs`, count its strings, and cache the result."""
    raw_table = pa.concat_tables(table for _, table in raw_chunks)
    arrays = {}
    frequencies = {}
    observed_null_tokens = {}
    value_formats = {}
    for name, column, parse_spec in zip(raw_table.column_names, raw_table.columns, parse_specs, strict=True):
        is_reparsed_as_string = bool(task.string_columns) and parse_spec.expected_type == STRING
        if read_spec.keeps_raw_text and not is_reparsed_as_string:
            arrays[name] = encode_raw_column(column)
            continue
        array, null_tokens = parse_column(column, parse_spec)
        if len(raw_chunks) > 1 and _has_unparsed_iso_date(array):
            # A chunk has one date format, but each file may have its own.
            return [
                chunk
                for raw_chunk in raw_chunks
                for chunk in _parse_chunks([raw_chunk], parse_specs, task, read_spec, cache_partition)
            ]
        arrays[name] = array
        observed_null_tokens[name] = null_tokens
        if array.type == DICTIONARY_STRING and not read_spec.is_for_copy:
            frequencies[name] = _compute_bounded_frequencies(array)
        if array.type == DICTIONARY_STRING and parse_spec.infers_format and column.type in STRING_TYPES:
            value_formats[normalize_name(name)] = find_value_formats(array.dictionary)
    table = pa.table(arrays)
    partitions = cache_batches(cache_partition, [table])
    file_runs = [(file_plan, len(file_table)) for file_plan, file_table in raw_chunks]
    return [ParsedChunk(file_runs, table.schema, partitions, frequencies, observed_null_tokens, value_formats)]


def _has_unparsed_iso_date(array: pa.Array) -> bool:
    """Return whether the parsed `array` has remained strings, of which at least one is a date in ISO 8601."""
    if array.type != DICTIONARY_STRING:
        return False
    return bool(pc.match_substring_regex(array.dictionary, f"^{ISO_DATE_PATTERN.pattern}$").true_count)


def _compute_bounded_frequencies(column: pa.Array) -> FrequencyTable:
    """Count the values of `column`, and sample them if they are too many or too long to send to the driver."""
    frequencies = FrequencyTable.from_column(column)
    distinct_count = len(frequencies.counts)
    byte_count = frequencies.values.nbytes
    if byte_count > max(MAX_COUNTED_VALUE_BYTES, LONG_TEXT_THRESHOLD_BYTES * distinct_count):
        return frequencies.sample_values(max(1, MAX_COUNTED_VALUE_BYTES * distinct_count // byte_count))
    if distinct_count > MAX_COUNTED_VALUES:
        return frequencies.sample_values(VALUE_SAMPLE_SIZE)
    return frequencies

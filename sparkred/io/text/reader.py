"""Parse text files in parallel, and infer the type of each column from all of their rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.errors import ErrorCollector, InputError
from sparkred.io.column_names import normalize_name
from sparkred.io.conversion import ConvertedPartition
from sparkred.io.dataset import Dataset, measure_long_text_sizes
from sparkred.io.files import InputFile
from sparkred.io.formats.registry import EXCEL_FORMAT, JSON_FORMAT, InputFormat
from sparkred.io.parsing_policy import ERROR_TOKENS
from sparkred.io.partition_cache import create_partition_cache
from sparkred.io.read_spec import ColumnParseSpec, ReadSpec
from sparkred.io.schema_merge import build_column_mapping, find_common_type, merge_file_partitions, require_same_columns
from sparkred.io.text.csv_parser import EscapeStyleError
from sparkred.io.text.jsonl import check_key_count
from sparkred.io.text.parse_tasks import ParseTask, create_parse_tasks, run_parse_task
from sparkred.io.text.spellings import replace_spellings
from sparkred.io.text.splits import OptionsRequiredError, TextFilePlan
from sparkred.io.text.validation import ParsedChunk, validate_columns
from sparkred.io.text.value_formats import PLAIN_SEPARATORS, ValueFormats, choose_value_formats
from sparkred.io.types import DICTIONARY_STRING, STRING

MAX_DRIVER_PARSE_BYTES = 2 << 20  # the driver parses this much faster than Spark starts a job


# Runs tasks on the engine, and returns the chunks of each, or None for a speculative task that failed.
RunParseTasks = Callable[[Sequence[ParseTask]], list[list[ParsedChunk] | None]]


def open_text_files(
    name: str, files: Sequence[InputFile], input_format: InputFormat, read_spec: ReadSpec, engine: Engine
) -> Dataset:
    """Parse `files` into one dataset, whose partitions are cached by `engine`.

    Args:
        name: The name of the table, for messages.
        files: The files, sorted by path.
        input_format: Their format.
        read_spec: The read options and column roles.
        engine: The engine that runs the tasks.

    Returns:
        The dataset. Validation errors in its columns are in `Dataset.error_collector`, and have not been raised.

    Raises:
        InputError: If the files are empty or malformed, or have different columns.
    """
    threads_per_file = max(1, engine.parallelism // len(files))
    read_spec = replace(read_spec, task_memory_bytes=engine.task_memory_bytes, threads_per_file=threads_per_file)
    inferred: dict[str, Any] = {}
    while True:  # each error sets options that cannot be inferred again
        try:
            dataset = _read_text_files(name, files, input_format, read_spec, engine)
            inferred |= dataset.read_options.get_inferred()
            return replace(dataset, read_options=read_spec.options.replace_inferred(inferred))
        except EscapeStyleError as error:
            read_spec = replace(read_spec, backslash_escapes=error.args[0])
        except OptionsRequiredError as error:
            inferred |= error.args[0]
            read_spec = replace(read_spec, options=replace(read_spec.options, **inferred))


def _read_text_files(
    name: str, files: Sequence[InputFile], input_format: InputFormat, read_spec: ReadSpec, engine: Engine
) -> Dataset:
    """Plan, parse and validate `files`. Raise EscapeStyleError or OptionsRequiredError to be called again."""
    file_plans = _plan_files(name, files, input_format, read_spec)
    if input_format is JSON_FORMAT and read_spec.is_for_copy:
        read_spec = replace(read_spec, keeps_raw_text=True)
    run_task = partial(run_parse_task, read_spec, create_partition_cache(engine))
    # A workbook is already in the driver's memory, because planning reads it.
    runs_on_driver = input_format is EXCEL_FORMAT or sum(file.size for file in files) <= MAX_DRIVER_PARSE_BYTES
    map_tasks = engine.map_on_driver if runs_on_driver else engine.map_tasks

    def run_tasks(tasks: Sequence[ParseTask]) -> list[list[ParsedChunk] | None]:
        return map_tasks(run_task, tasks, "Reading")

    tasks, chunks_by_task = _parse_files(file_plans, run_tasks)
    column_names = _merge_column_names(name, file_plans, chunks_by_task)
    column_types = _resolve_column_types(column_names, tasks, chunks_by_task, run_tasks, read_spec)
    chunks = list(chain.from_iterable(chunks_by_task))
    column_formats = _merge_value_formats(chunks)
    # A float such as 1.250 may be an integer with a thousands separator, and one such as 2.5 rules out a decimal comma.
    has_other_format = any(formats and PLAIN_SEPARATORS not in formats for formats in column_formats.values())
    float_columns = [normalize_name(name) for name, data_type in column_types.items() if data_type == pa.float64()]
    if float_columns and (has_other_format or read_spec.options.get_inferred().get("thousands") == "."):
        string_tasks = [replace(task, string_columns=frozenset(float_columns), is_speculative=False) for task in tasks]
        string_chunks = [chunk for task_chunks in run_tasks(string_tasks) for chunk in task_chunks or ()]
        column_formats = _merge_value_formats(string_chunks) | column_formats
    if required_options := choose_value_formats(column_formats.values(), read_spec.options):
        raise OptionsRequiredError(required_options)
    return _build_dataset(name, files, file_plans, chunks, column_types, read_spec, engine)


def _merge_value_formats(chunks: Sequence[ParsedChunk]) -> dict[str, ValueFormats]:
    """Return the formats that fit a column in all `chunks`, by its normalized name."""
    column_formats: dict[str, ValueFormats] = {}
    for chunk in chunks:
        for name, formats in chunk.value_formats.items():
            column_formats[name] = column_formats.get(name, formats) & formats
    return column_formats


def _build_dataset(
    name: str,
    files: Sequence[InputFile],
    file_plans: Sequence[TextFilePlan],
    chunks: Sequence[ParsedChunk],
    column_types: dict[str, pa.DataType],
    read_spec: ReadSpec,
    engine: Engine,
) -> Dataset:
    """Validate `chunks`, and combine their partitions into a dataset with `column_types`.

    A column is dropped if it has no name in any of `file_plans` and no values, unless `read_spec` expects it.
    """
    unnamed_columns = frozenset.intersection(*(file_plan.unnamed_columns for file_plan in file_plans))
    fields = []
    for column_name, data_type in column_types.items():
        is_unnamed_and_empty = column_name in unnamed_columns and data_type == pa.null()
        if not is_unnamed_and_empty or read_spec.get_expected_type(column_name) is not None:
            fields.append((column_name, STRING if data_type == DICTIONARY_STRING else data_type))
    schema = pa.schema(fields)

    errors = ErrorCollector()
    units, observed_null_tokens, spellings_by_column = validate_columns(schema, chunks, read_spec, errors)

    file_partitions = [
        (
            [(plan.file, row_count) for plan, row_count in file_runs],
            partition,
            build_column_mapping(schema.names, chunk.schema.names),
        )
        for chunk in chunks
        for partition, file_runs in chunk.iter_partition_runs()
    ]
    long_text_sizes = measure_long_text_sizes([partition for _, partition, _ in file_partitions])
    dataset = merge_file_partitions(name, schema, files, file_partitions, read_spec, long_text_sizes, engine)
    inferred = {option: value for plan in file_plans for option, value in plan.inferred_options.items()}
    if error_tokens := ERROR_TOKENS & {token.lower() for tokens in observed_null_tokens.values() for token in tokens}:
        inferred["missing"] = sorted(error_tokens)
    if spellings_by_column:
        inferred["case"] = "fold"
        converters = {column: partial(replace_spellings, mapping) for column, mapping in spellings_by_column.items()}
        dataset = replace(dataset, partitions=[ConvertedPartition(parent, converters) for parent in dataset.partitions])
    first_column = next(iter(column_types))
    has_row_names = first_column in unnamed_columns and first_column in schema.names
    return replace(
        dataset,
        has_inferred_types=True,
        read_options=read_spec.options.replace_inferred(inferred),
        units=units,
        observed_null_tokens=observed_null_tokens,
        error_collector=errors,
        declared_types=file_plans[0].declared_types,
        excluded_columns=file_plans[0].excluded_columns,
        row_name_column=first_column if has_row_names else None,
    )


def _parse_files(
    file_plans: Sequence[TextFilePlan], run_tasks: RunParseTasks
) -> tuple[list[ParseTask], list[list[ParsedChunk]]]:
    """Parse all `file_plans` with `run_tasks`, and return the successful tasks and the chunks of each.

    A split may fail only because its boundary is inside a quoted field. Its file is therefore parsed again as one
    split, which either succeeds or raises an error with the correct line number.
    """
    tasks = create_parse_tasks(file_plans)
    results = list(zip(tasks, run_tasks(tasks), strict=True))
    failed_paths = {task.file_plan.file.path for task, chunks in results if chunks is None}
    if failed_paths:
        failed_plans = [replace(plan, splits=()) for plan in file_plans if plan.file.path in failed_paths]
        tasks = [ParseTask([(plan, plan.whole_file_split)]) for plan in failed_plans]
        results = [(task, chunks) for task, chunks in results if task.file_plan.file.path not in failed_paths]
        results += zip(tasks, run_tasks(tasks), strict=True)
        results.sort(key=lambda result: result[0].file_plan.file.path)
    return [task for task, _ in results], [chunks or [] for _, chunks in results]


def _resolve_column_types(
    column_names: Sequence[str],
    tasks: Sequence[ParseTask],
    chunks_by_task: list[list[ParsedChunk]],
    run_tasks: RunParseTasks,
    read_spec: ReadSpec,
) -> dict[str, pa.DataType]:
    """Return the type of each of `column_names` in all chunks, and update `chunks_by_task` in place to match.

    If a column is numeric in one chunk and text in another, the task of the first is run again to read it as strings.
    That is rare, whereas keeping the raw text until all rows are parsed would double the memory of every table.
    """
    parse_specs = read_spec.build_parse_specs(column_names)
    common_types = _find_common_types(column_names, chunks_by_task)
    text_columns = [
        name for name, data_type in common_types.items() if data_type is None or data_type == DICTIONARY_STRING
    ]
    repeated_tasks = {}  # by task index
    for task_index, chunks in enumerate(chunks_by_task):
        string_columns = frozenset(
            normalize_name(name)
            for name, chunk_types in _collect_chunk_types(text_columns, [chunks]).items()
            if _has_lost_raw_text(chunk_types, parse_specs[name])
        )
        if string_columns:
            repeated_tasks[task_index] = replace(tasks[task_index], string_columns=string_columns, is_speculative=False)
    if repeated_tasks:
        results = run_tasks(list(repeated_tasks.values()))
        for task_index, reparsed_chunks in zip(repeated_tasks, results, strict=True):
            chunks_by_task[task_index] = reparsed_chunks or []
        common_types = _find_common_types(column_names, chunks_by_task)
    # The types can still conflict only in a JSON column that is nested in some rows.
    return {name: data_type or pa.binary() for name, data_type in common_types.items()}


def _has_lost_raw_text(chunk_types: Sequence[pa.DataType], parse_spec: ColumnParseSpec) -> bool:
    """Return whether parsing a text column as `chunk_types` has discarded strings that it must keep.

    That includes a chunk of type null if the empty string is not a null token of `parse_spec`, because an empty string
    then is null only among numbers.
    """
    lossless_types = {DICTIONARY_STRING}
    if "" in parse_spec.null_tokens:
        lossless_types.add(pa.null())
    return not lossless_types.issuperset(chunk_types)


def _plan_files(
    name: str, files: Sequence[InputFile], input_format: InputFormat, read_spec: ReadSpec
) -> list[TextFilePlan]:
    """Return the plans of the non-empty `files`. Raise InputError if there are none, or if their columns differ."""
    options = read_spec.options
    file_plans: list[TextFilePlan] = []
    for file in files:
        if "encoding" in options.get_inferred() and "encoding" in input_format.option_names:
            file.check_inherited_encoding(options.get_inferred()["encoding"])
        plan = _plan_file(file, input_format, read_spec)
        if plan is None:
            continue
        if file_plans:
            _require_matching_header(file_plans[0], plan)
        elif plan.inferred_options.get("no_header"):
            read_spec = replace(read_spec, options=options.replace_inferred(plan.inferred_options))
        elif plan.column_names and not options.no_header and not len(read_spec.expected_schema):
            # The names of the first file identify the header of each later file.
            first_schema = pa.schema((column_name, pa.null()) for column_name in _list_named_columns(plan))
            read_spec = replace(read_spec, expected_schema=first_schema)
        file_plans.append(plan)
    if file_plans:
        return file_plans
    if options.skip_rows:
        raise InputError(f"{name} is empty after line {options.skip_rows}. Lower --skip-rows, or specify another file.")
    raise _create_empty_input_error(name)


def _plan_file(file: InputFile, input_format: InputFormat, read_spec: ReadSpec) -> TextFilePlan | None:
    """Plan `file` with `read_spec`, and with any further header option that the file turns out to require."""
    try:
        return input_format.plan_splits(file, read_spec)
    except OptionsRequiredError as error:
        inferred = error.args[0]
    plan = _plan_file(file, input_format, replace(read_spec, options=replace(read_spec.options, **inferred)))
    return plan and replace(plan, inferred_options=inferred | plan.inferred_options)


def _create_empty_input_error(name: str) -> InputError:
    return InputError(f"{name} is empty. Export the table again, or specify another file.")


def _require_matching_header(first_plan: TextFilePlan, plan: TextFilePlan) -> None:
    """Raise InputError if the files of `first_plan` and `plan` both have a header, and name different columns."""
    have_headers = first_plan.column_names is not None and plan.column_names is not None
    if have_headers and plan.column_names != first_plan.column_names:
        require_same_columns(first_plan.file, _list_named_columns(first_plan), plan.file, _list_named_columns(plan))


def _list_named_columns(file_plan: TextFilePlan) -> list[str]:
    return [name for name in file_plan.column_names or () if name not in file_plan.unnamed_columns]


def _merge_column_names(
    name: str, file_plans: Sequence[TextFilePlan], chunks_by_task: Sequence[Sequence[ParsedChunk]]
) -> list[str]:
    """Return the union of the column names of `file_plans`, or for JSON of the chunks, in order of first occurrence."""
    name_lists = [file_plan.column_names for file_plan in file_plans if file_plan.column_names]
    if not name_lists:
        name_lists = [chunk.schema.names for chunk in chain.from_iterable(chunks_by_task)]
    merged_names: list[str] = []
    for column_names in name_lists:
        if column_names == merged_names:
            continue
        column_mapping = build_column_mapping(column_names, merged_names)
        merged_names += [column_name for column_name, match in column_mapping.items() if match is None]
        if file_plans[0].column_names is None:
            check_key_count(name, len(merged_names))
    if not merged_names:
        raise _create_empty_input_error(name)
    return merged_names


def _collect_chunk_types(
    column_names: Sequence[str], chunks_by_task: Sequence[Sequence[ParsedChunk]]
) -> dict[str, list[pa.DataType]]:
    """Return the types that each of `column_names` has in the chunks. It has type null in a chunk that lacks it."""
    types_by_column: dict[str, list[pa.DataType]] = {name: [] for name in column_names}
    previous_schema = None
    for chunk in chain.from_iterable(chunks_by_task):
        schema = chunk.schema
        if previous_schema is not None and schema == previous_schema:
            continue
        previous_schema = schema
        column_mapping = build_column_mapping(column_names, schema.names)
        chunk_types = dict(zip(schema.names, schema.types, strict=True))
        for name in column_names:
            name_in_chunk = column_mapping.get(name, name)
            types_by_column[name].append(chunk_types.get(name_in_chunk, pa.null()))
    return types_by_column


def _find_common_types(
    column_names: Sequence[str], chunks_by_task: Sequence[Sequence[ParsedChunk]]
) -> dict[str, pa.DataType | None]:
    """Return the common type of each of `column_names` in the chunks, or None if its types are incompatible."""
    types_by_column = _collect_chunk_types(column_names, chunks_by_task)
    return {name: find_common_type(data_types) for name, data_types in types_by_column.items()}

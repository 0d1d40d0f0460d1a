"""The public function `predict`, which applies a learned rule list."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.api.apply import build_returned_table, load_spark_input, reject_unused_read_options, write_output_table
from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.loading import inherit_read_options, load_rules
from sparkred.conformance.conformer import build_read_spec
from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.induction.domains import get_fitted_schema, list_format_columns
from sparkred.induction.inference import (
    RuleScorer,
    ScoredRows,
    append_outcome_columns,
    reject_outcome_name_conflicts,
    score_dataset,
)
from sparkred.induction.prediction import build_outcome_table
from sparkred.io.column_names import list_id_columns
from sparkred.io.dataset import Dataset, InMemoryPartition, Partition, collect_table
from sparkred.io.formats.dataframes import is_from_package
from sparkred.io.read_spec import match_columns
from sparkred.io.reader import open_for_copy, open_with_spec
from sparkred.io.sparse import get_sparse_columns
from sparkred.io.text.type_inference import normalize_strings
from sparkred.io.text.validation import TOTALS_LABEL_PATTERN
from sparkred.io.types import factorize_column, is_string_type
from sparkred.io.writer import is_delimited_output, validate_table_output
from sparkred.options.base import NameList, PathOrUri
from sparkred.options.commands import InMemoryInput, PredictCommand
from sparkred.options.read import ReadOptions
from sparkred.results.rules import RulesResult

NUMBER_SEPARATOR_PATTERN = r"\d,\d|\.\d{3}\.\d{3}"


@define_public_function(PredictCommand)
def predict(
    data: PathOrUri | InMemoryInput,
    result: PathOrUri | InMemoryInput | None = None,
    *,
    overwrite: bool = False,
    output: PathOrUri | None = None,
    output_format: str | None = None,
    partition_by: NameList | None = None,
    raw: bool = False,
    prefix: str | None = None,
    probability: str | None = None,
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
) -> Any:
    """Append to each row of `data` the prediction of the rule list in `result`, which comes from `rules`.

    The four new columns are `prediction`, the first `rule` that matches the row, and that rule's `confidence` and
    `probability`. Values are matched to those of the training table, so `yes` is the category `Yes`. The fraction
    of rows with an unseen category is logged for each column, except for a lazy Spark DataFrame.

    Returns:
        With `output`, an `ApplyResult` that describes the written table. Otherwise the table itself: a pandas, Polars
        or lazy Spark DataFrame if `data` is one, a Spark DataFrame if `data` is a path, a state or a catalog table that
        is read on the session `spark`, and else an Arrow table. For a sparse matrix, it has only the new columns.

    Raises:
        InputError: `result` has no rules, a tested column is absent or has an ambiguous value or one of another type,
            the name of a new column is taken, or `output` exists and `overwrite` is not set.
        StorageError: A file cannot be read or written.

    Examples:
        >>> import sparkred
        >>> result = sparkred.rules({"side": ["l", "r"] * 9, "y": ["no", "yes"] * 9}, label="y")
        >>> sparkred.predict({"side": ["r", "l"]}, result)["prediction"].to_pylist()
        ['yes', 'no']
    """
    return run_command(PredictCommand, _run_predict, locals())


def _run_predict(command: PredictCommand) -> Any:
    spark_frame = load_spark_input(command)
    data: Any = command.data if spark_frame is None else spark_frame
    result = load_rules(command.result)
    read_options = inherit_read_options(result.read_options, command)
    outcomes = build_outcome_table(result, command.probability)
    outcomes = outcomes.rename_columns([(command.prefix or "") + name for name in outcomes.column_names])
    if spark_frame is not None and command.output is None:
        return _predict_on_spark(spark_frame, result, read_options, outcomes)
    with open_context(command, data) as context:
        dataset = open_for_copy(
            data,
            read_options,
            context.engine,
            is_delimited_output(command),
            id_columns=list_id_columns(result.id),
            format_columns=list_format_columns(result),
            expected_schema=build_read_spec(get_fitted_schema(result), read_options).expected_schema,
        )
        reject_unused_read_options(command, dataset)
        reject_outcome_name_conflicts(dataset.schema.names, outcomes.column_names)
        if command.output is not None:
            validate_table_output(command, dataset)
        scored = _score_copy(data, dataset, result, read_options, context.engine)
        predicted = append_outcome_columns(dataset, scored.rule_indices, outcomes)
        if command.output is not None:
            summary = write_output_table(command, predicted, predicted.schema.names, context)
            return replace(summary, unseen=scored.unseen_fractions)
        if is_from_package(data, "pandas"):
            return data.assign(**collect_table(predicted, outcomes.column_names).to_pandas().set_axis(data.index))
        if is_from_package(data, "polars") and hasattr(data, "hstack"):  # a LazyFrame has no hstack
            return data.hstack(type(data)(collect_table(predicted, outcomes.column_names)))
        is_sparse = bool(get_sparse_columns(dataset))  # returning its columns would densify it
        column_names = outcomes.column_names if is_sparse else predicted.schema.names
        return build_returned_table(data, predicted, column_names, context.engine)


def _score_copy(data: Any, copy: Dataset, result: RulesResult, options: ReadOptions, engine: Engine) -> ScoredRows:
    """Score the rows of `copy`, which is `data` opened with `open_for_copy`.

    A copy of a text file or a pandas DataFrame is not validated. If it does not conform as it is, `data` is read again
    with validation, which infers its number and date formats, or reports the invalid row.
    """
    if not (copy.has_inferred_types or is_from_package(data, "pandas")):
        return score_dataset(copy, result, options, engine)
    format_columns = list_format_columns(result)
    if not _requires_validation(copy, format_columns, options, engine):
        with suppress(InputError):
            return score_dataset(copy, result, options, engine, is_copy=True)
    feature_names = RuleScorer.from_dataset(copy, result, options).conformer.input_names
    other_names = [name for name in copy.schema.names if name not in feature_names]
    read_spec = build_read_spec(
        get_fitted_schema(result), options, unvalidated_columns=other_names, format_columns=format_columns
    )
    return score_dataset(open_with_spec(data, read_spec, engine), result, options, engine)


def _requires_validation(copy: Dataset, format_columns: Sequence[str], options: ReadOptions, engine: Engine) -> bool:
    """Return whether `copy` is a text file that could be misread even if all its values conform.

    A decimal comma in one of `format_columns`, for example, means that 1.250 in a tested column is not a fraction.
    """
    if not copy.has_inferred_types:
        return False
    if options.get_inferred().get("thousands") == ".":  # the whole column determines whether 1.250 is a fraction
        return True
    format_names = match_columns(format_columns, copy.schema.names)
    unparsed_names = [field.name for field in copy.schema if field.name in format_names and is_string_type(field.type)]
    check_partition = partial(_may_be_misread, copy.schema.names[0], unparsed_names)
    return any(engine.map_tasks(check_partition, copy.partitions, "Checking rows"))


def _may_be_misread(first_column_name: str, unparsed_names: Sequence[str], partition: Partition) -> bool:
    """Return whether `partition` may have a header or totals row, or number separators in `unparsed_names`."""
    if _may_have_header_or_totals_row(first_column_name, partition):
        return True
    return any(map(_has_number_separators, partition.read(unparsed_names).columns))


def _has_number_separators(column: pa.ChunkedArray) -> bool:
    """Return whether `column` has a string such as `1,5` or `1.250.000`, which a plain number cannot be."""
    strings = (chunk.dictionary if pa.types.is_dictionary(chunk.type) else chunk for chunk in column.chunks)
    return any(pc.match_substring_regex(chunk, NUMBER_SEPARATOR_PATTERN).true_count for chunk in strings)


def _may_have_header_or_totals_row(first_column_name: str, partition: Partition) -> bool:
    """Return whether the first column of `partition` contains its own name, or ends in a label such as "Total"."""
    column = partition.read([first_column_name])[0]
    if not is_string_type(column.type):
        return False
    values, _ = factorize_column(column)
    has_column_name = pc.index(normalize_strings(values), first_column_name).as_py() >= 0
    return has_column_name or bool(TOTALS_LABEL_PATTERN.fullmatch((column[-1].as_py() or "").strip()))


def _predict_on_spark(frame: Any, result: RulesResult, read_options: ReadOptions, outcomes: pa.Table) -> Any:
    """Return a lazy DataFrame: the Spark `frame`, followed by the columns of `outcomes` for each row's rule.

    This maps over Arrow batches, because Spark's planner runs out of memory on the SQL of a long rule list.
    """
    from pyspark.sql.pandas.types import from_arrow_schema
    from pyspark.sql.types import StructType

    input_names = frame.columns
    reject_outcome_name_conflicts(input_names, outcomes.column_names)
    untyped_input = Dataset("the DataFrame", pa.schema((name, pa.null()) for name in input_names), [])
    scorer = RuleScorer.from_dataset(untyped_input, result, read_options)
    # Positional aliases, so that no name needs quoting.
    aliases = [f"c{index}" for index in range(len(input_names) + outcomes.num_columns)]

    def predict_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            rule_indices, _ = scorer.score_partition(InMemoryPartition(pa.table(batch).rename_columns(input_names)))
            new_columns = outcomes.take(rule_indices).columns
            yield pa.record_batch([*batch.columns, *(column.combine_chunks() for column in new_columns)], aliases)

    frame = frame.toDF(*aliases[: len(input_names)])
    outcome_schema = outcomes.rename_columns(aliases[len(input_names) :]).schema
    output_schema = StructType([*frame.schema, *from_arrow_schema(outcome_schema, prefer_timestamp_ntz=True)])
    return frame.mapInArrow(predict_batches, output_schema).toDF(*input_names, *outcomes.column_names)

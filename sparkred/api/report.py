"""The public functions `report` and `plot`."""

from typing import TYPE_CHECKING, Any

from sparkred.api.context import open_context, require_optional_packages
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.load import load
from sparkred.api.loading import is_directory, load_result_fields
from sparkred.api.models import restore_model
from sparkred.api.versions import history
from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.writer import validate_file_output, write_file_output
from sparkred.options.base import PathOrUri
from sparkred.options.commands import InMemoryInput, ReportCommand
from sparkred.options.commands.base import has_extension
from sparkred.options.runtime import RuntimeOptions
from sparkred.reporting.column_csv import render_column_csv
from sparkred.reporting.state_details import build_detailed_result
from sparkred.results.deserialization import deserialize_evaluation
from sparkred.results.evaluate import EvaluateResult
from sparkred.results.history import VersionInfo
from sparkred.results.reduce import ReduceResult
from sparkred.results.rules import RulesResult
from sparkred.results.select import SelectResult
from sparkred.results.tables import ReportResult
from sparkred.state.metadata.transaction import read_latest_version
from sparkred.state.metadata.version import StateVersion

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ReportableResult = ReduceResult | SelectResult | RulesResult | EvaluateResult


@define_public_function(ReportCommand)
def report(
    result: PathOrUri | InMemoryInput,
    output: PathOrUri = "report.html",
    *,
    overwrite: bool = False,
    evaluation: PathOrUri | InMemoryInput | None = None,
    title: str | None = None,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> ReportResult:
    """Write a self-contained HTML report on `result` to `output`, or its table of columns if `output` ends in .csv.

    The CSV file has a row with the fields of `ColumnDecision` for each input column of a reduct or a selection. Text
    that a spreadsheet would run as a formula is prefixed with an apostrophe.

    The report has these sections, where they apply:

    - The suspect columns, with reasons.
    - For rules and evaluations, each class's recall, precision, ROC AUC and average precision, and the confusion
      matrix. Above 50 classes, the most frequent errors replace the matrix.
    - The selected columns: for a reduct what its search started from and each column's reason and witness pair, and
      for a selection each column's reason, gain, evidence, stability and runner-up.
    - With an evaluation, the held-out score against the number of columns, and the scores of every model.
    - With costs, the coverage or the held-out score against the cost.
    - For a reduct or a selection, the table of all input columns: keep or drop, the reason, the score and the cost.
    - For a state, the history of the columns by version.
    - The coverage or gain after each step, the shortest list for each level, and the missing values per column.
    - The table's name, rows and classes, the options, and the version.

    Names are drawn with the reader's fonts, so any script is displayed.

    For a state that has been updated, the steps are measured on its current rows, on Spark if `master` is set. Above
    20,000 rows they are estimated from a sample of pairs, and the page says so. The methods `neighborhood` and `semi-p`
    always count exactly, in one pass for each column.

    A result or state of release 0.1.0 has no suspects and no reasons for dropped columns; run the command again, or
    `refit` the state. An evaluation of that release is rejected, and must be run again.

    Returns:
        A `ReportResult`, with the path and the size of the file.

    Raises:
        InputError: A result is unreadable, `evaluation` does not match `result`, `output` exists and `overwrite` is
            not set, or jinja2 or matplotlib is not installed.
        StorageError: A file cannot be read or written.
        CorruptStateError: `result` is a state, and one of its files is missing or corrupt.

    Examples:
        >>> import sparkred, tempfile
        >>> table = {"id": [1, 2, 3], "a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": ["yes", "no", "no"]}
        >>> result = sparkred.reduce(table, label="y", id="id")
        >>> sparkred.report(result, tempfile.mkdtemp() + "/report.html").bytes_written > 0
        True
    """
    return run_command(ReportCommand, _run_report, locals())


def _run_report(command: ReportCommand) -> ReportResult:
    validate_file_output(command.output, "--output", command.overwrite, [command.result, command.evaluation])
    with open_context(command) as context:
        if has_extension(command.output, "csv"):
            content = render_column_csv(load(command.result))
        else:
            content = _render_page(command, context.engine)
    write_file_output(command.output, content)
    return ReportResult(str(command.output), len(content), context.measure_timings())


def _render_page(command: ReportCommand, engine: Engine) -> bytes:
    require_optional_packages("report", "report", {"jinja2": "jinja2", "matplotlib": "matplotlib"})
    from sparkred.reporting.page import render_report

    evaluation = None if command.evaluation is None else deserialize_evaluation(load_result_fields(command.evaluation))
    result, versions = _load_result_and_versions(command.result, engine)
    if evaluation:
        _validate_evaluation(evaluation, result)
    return render_report(result, evaluation, versions, command.title).encode("utf-8", "backslashreplace")


def plot(result: PathOrUri | InMemoryInput) -> "Axes":  # noqa: UP037 (`inspect.signature` would evaluate the name)
    """Draw the main chart of the report on `result` in a new pyplot figure, which a notebook shows below the cell.

    For `reduce` it is the coverage, and for `evaluate` the held-out score: against the cost if the result has costs,
    and otherwise against the number of columns. For `select` it is the cumulative gain. A result without steps, such as
    a reduct that consists of predictors only, gets a bar for the score of each of its best columns.

    Args:
        result: A result of `reduce`, `select` or `evaluate`, the path of its JSON file, or a state. The steps of an
            updated state are measured on its current rows, as in `report`.

    Returns:
        The matplotlib `Axes`. In a script, call `matplotlib.pyplot.show()` or `axes.figure.savefig(path)`.

    Raises:
        InputError: `result` has no chart, or matplotlib is not installed.
    """
    require_optional_packages("plot", "report", {"matplotlib": "matplotlib"})
    from sparkred.reporting.plot import plot_result

    if not is_directory(result):
        return plot_result(load(result))
    with open_context(RuntimeOptions()) as context:
        return plot_result(_load_result_and_versions(result, context.engine)[0])


def _load_result_and_versions(argument: Any, engine: Engine) -> tuple[ReportableResult, list[VersionInfo]]:
    """Load the result that `argument` names. The list of versions is empty unless `argument` is a state."""
    if is_directory(argument):
        return _load_state_result(argument, engine)
    result = load(argument)
    if not isinstance(result, ReportableResult):
        raise InputError(
            f"`report` does not accept a {type(result).__name__}. Pass a result of `reduce`, `select`, `rules` or "
            "`evaluate`. After an update, pass the state."
        )
    return result, []


def _load_state_result(state_uri: PathOrUri, engine: Engine) -> tuple[ReportableResult, list[VersionInfo]]:
    """Return the detailed result of the latest version of the state at `state_uri`, and the history up to it."""

    def read_state(state: StateVersion) -> tuple[ReportableResult, list[VersionInfo]]:
        result = build_detailed_result(restore_model(state.load_model()), state.stored_rows.live_dataset, engine)
        # Omit the versions that were committed after `state` was opened.
        return result, [info for info in history(state_uri).versions if info.version <= state.version]

    return read_latest_version(state_uri, read_state)


def _validate_evaluation(evaluation: EvaluateResult, result: ReportableResult) -> None:
    """Raise `InputError` unless `evaluation` can be shown in the report on `result`."""
    if isinstance(result, EvaluateResult):
        raise InputError("The result is itself an evaluation. Omit --evaluation, or pass a reduct or a selection.")
    if evaluation.label != result.label:
        result_label = "has no label" if result.label is None else f"is for {result.label!r}"
        raise InputError(
            f"--evaluation is for the label {evaluation.label!r}, but the result {result_label}. "
            "Pass a result and an evaluation for the same label."
        )

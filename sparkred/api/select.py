"""The public function `select`."""

from dataclasses import replace
from typing import Any, cast

from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.models import run_fit_command
from sparkred.options.base import CostsInput, NameList, PathOrUri, WeightMapping
from sparkred.options.commands import InMemoryInput, SelectCommand
from sparkred.options.model import SelectOptions
from sparkred.preprocessing.profile import profile_table
from sparkred.results.reduce import DryRunEstimate
from sparkred.results.select import SelectResult
from sparkred.selection.fit import estimate_selection_cost
from sparkred.selection.model import ZERO_RADIUS_OPTIONS
from sparkred.selection.screening import screen_columns


@define_public_function(SelectCommand)
def select(
    data: PathOrUri | InMemoryInput,
    *,
    label: str | None = None,
    unlabelled: bool | None = None,
    id: str | NameList | None = None,
    group: str | None = None,
    weight: str | None = None,
    ignore: NameList = (),
    categorical: NameList = (),
    numeric: NameList | None = None,
    keep: NameList = (),
    top: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    costs: CostsInput | None = None,
    budget: float | None = None,
    state: PathOrUri | None = None,
    store: NameList = (),
    drift_threshold: NameList | WeightMapping = (),
    drift_ignore: NameList = (),
    dry_run: bool = False,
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
) -> SelectResult | DryRunEstimate:
    """Select the `top` columns of `data` that together best predict `label`.

    Without `top`, every column that improves the prediction by more than chance is selected. With `costs` and
    `budget`, the columns cost at most `budget` in total; `costs` alone only reports their cost. docs/select.md
    describes the method. The result does not depend on row or column order, partitions, threads or engine; ties go to
    the first name, ignoring case.

    A numeric label with more than 10 distinct values is a regression target if the number of rows per distinct value
    is below 3 (integers that count from about 0, like class codes), 10 (other integers) or 100 (non-integers). With
    more than 1,000 distinct values it always is. The outer 1% of a regression target is clipped on each side.

    A duplicated record weighs as much as its copies, up to eight. Equal rows are not merged if the columns have so few
    values that equal rows are expected, unless all counts of a class have a common divisor. Only the 500 most frequent
    categories of a column are distinguished, and more than 64 classes are distributed among 64. A column counts as a
    copy of a selected one if their differences between rows have a correlation above 0.95, whatever its units or
    spelling.

    Returns:
        A `SelectResult`, whose `selected` lists the columns, best first. With `dry_run=True`, a `DryRunEstimate` of
        the time and memory.

    Raises:
        InputError: An option or the table is invalid, `label` is omitted, or `state` already exists.
        StorageError: A file cannot be read or written.

    Examples:
        >>> import sparkred
        >>> table = {"noise": [n % 7 for n in range(100)], "side": ["l", "r"] * 50, "y": ["no", "yes"] * 50}
        >>> sparkred.select(table, label="y").selected
        ['side']
    """
    return run_command(SelectCommand, _run_select, locals())


def _run_select(command: SelectCommand) -> SelectResult | DryRunEstimate:
    command.validate_label_options()
    options = command.extract_options(SelectOptions)
    if not command.dry_run:
        return cast(SelectResult, run_fit_command(command, options))
    with open_context(command, command.data) as context:
        dataset, roles = screen_columns(*context.open_input(command), replace(options, budget=None), context.engine)
        profile = profile_table(dataset, roles, ZERO_RADIUS_OPTIONS, context.engine, allow_regression=True)
        profile = profile.require_attributes(dataset.name)
        return estimate_selection_cost(dataset.row_count, profile, options, context.engine)

"""The public function `rules`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.loading import inherit_read_options, load_column_selection
from sparkred.api.models import run_fit_command
from sparkred.errors import InputError
from sparkred.io.read_spec import match_columns
from sparkred.options.base import NameList, PathOrUri, WeightMapping
from sparkred.options.commands import InMemoryInput, RulesCommand
from sparkred.options.model import RuleOptions
from sparkred.results.rules import RulesResult


@define_public_function(RulesCommand)
def rules(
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
    max_rules: int | None = None,
    max_conditions: int | None = None,
    min_support: int = 1,
    min_confidence: float = 0.0,
    class_weight: NameList | WeightMapping = (),
    attributes: NameList | None = None,
    certain: bool = False,
    sample: int | None = None,
    seed: int = 0,
    state: PathOrUri | None = None,
    store: NameList = (),
    drift_threshold: NameList | WeightMapping = (),
    drift_ignore: NameList = (),
    result: PathOrUri | InMemoryInput | None = None,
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
) -> RulesResult:
    """Learn a short, ordered list of if-then rules that predict `label` from `data`.

    The counts of each rule are exact over the whole table. With `certain=True`, learn the rules that no row
    contradicts instead. docs/rules.md describes both.

    Unless `certain` is set, a numeric column is searched in 64 to 200 bins, and each threshold is then moved to the
    roundest number that performs about as well. If one class has over 60% of the rows, a list whose rules predict the
    other classes is preferred, provided that it performs about as well.

    Returns:
        A `RulesResult`, which `predict` and `sql` accept. Its `all_rules` ends with the default rule.

    Raises:
        InputError: An option or the table is invalid, no label is specified, or `state` already exists.
        StorageError: A file cannot be read or written.

    Examples:
        >>> import sparkred
        >>> table = {"age": [*range(20, 40), *range(60, 90)], "y": ["no"] * 20 + ["yes"] * 30}
        >>> [str(rule) for rule in sparkred.rules(table, label="y", numeric="age").all_rules]
        ['if age > 50 then yes', 'otherwise no']
    """
    return run_command(RulesCommand, _run_rules, locals())


def _run_rules(command: RulesCommand) -> RulesResult:
    read_options = None
    if command.result is not None:
        result_fields = load_column_selection(command.result)
        read_options = inherit_read_options(result_fields.get("read_options", {}), command)
        command = _inherit_columns(command, result_fields)
    if command.label is None:
        raise InputError("`rules` requires a label column. Pass --label COL.")
    return cast(RulesResult, run_fit_command(command, command.extract_options(RuleOptions), read_options))


def _inherit_columns(command: RulesCommand, result_fields: Mapping[str, Any]) -> RulesCommand:
    """Return `command` with the selected columns, the label and the column types in `result_fields`."""
    selected_columns = list(result_fields.get("reduct") or result_fields.get("selected") or [])
    if not selected_columns:
        raise InputError("The result has no columns for rules to test. Pass another result, or omit --result.")
    label = command.label or result_fields.get("label")
    stored_options = result_fields.get("options", {})
    used_columns = [*selected_columns, str(label)]
    type_overrides: dict[str, Any] = {
        option: getattr(command, option) or sorted(match_columns(stored_options.get(option, ()), used_columns))
        for option in ("categorical", "numeric")
    }
    return replace(command, result=None, attributes=selected_columns, label=label, **type_overrides)

"""Implement `sparkred.refit`: fit the model of a state from scratch, optionally with other options."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pyarrow as pa

from sparkred.api.context import CommandContext, open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.models import raise_if_degenerate, restore_model
from sparkred.api.versions import build_version_result
from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.column_names import find_columns
from sparkred.io.conversion import convert_dataset
from sparkred.io.dataset import Dataset
from sparkred.io.read_spec import ReadSpec, check_null_token_columns
from sparkred.model import Model
from sparkred.model.costs import read_costs
from sparkred.options.base import CostsInput, NameList, PathOrUri, WeightMapping, format_flag
from sparkred.options.commands import RefitCommand
from sparkred.options.model import ReduceOptions
from sparkred.options.read import ReadOptions
from sparkred.preprocessing.roles import IGNORED_REASON, ColumnRoles, assign_roles
from sparkred.results.versions import VersionResult
from sparkred.state.data.segments import write_all_rows, write_model
from sparkred.state.merge.column_patterns import resolve_missing_positions
from sparkred.state.metadata.schema import StateSchema
from sparkred.state.metadata.transaction import Transaction, run_transaction

ATTRIBUTE_TYPES = ("categorical", "numeric")
SINGLE_COLUMN_OPTIONS = ("group", "weight")


@define_public_function(RefitCommand)
def refit(
    state: PathOrUri,
    *,
    method: str | None = None,
    search: str | None = None,
    coverage: float | None = None,
    scaling: str | None = None,
    delta: float | None = None,
    lambda_: float | None = None,
    precision: float | None = None,
    metric: str | None = None,
    seed: int | None = None,
    top: int | None = None,
    sample: int | None = None,
    costs: CostsInput | None = None,
    budget: float | None = None,
    max_rules: int | None = None,
    max_conditions: int | None = None,
    min_support: int | None = None,
    min_confidence: float | None = None,
    class_weight: NameList | WeightMapping | None = None,
    certain: bool | None = None,
    group: str | None = None,
    weight: str | None = None,
    ignore: NameList | None = None,
    categorical: NameList | None = None,
    numeric: NameList | None = None,
    keep: NameList | None = None,
    missing: NameList = (),
    reset: NameList = (),
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> VersionResult:
    """Infer the attributes, types and radii of `state` again, search from scratch, and commit a new version.

    An option that is passed replaces the stored one, also for later commands. `missing` adds to the stored null tokens,
    and rewrites the rows with those values as null; only a rollback restores them. Only the options of the command that
    created the state apply, and `label`, `id` and `attributes` cannot be changed.

    Returns:
        The new version, with the attributes that the refit added and removed.

    Raises:
        InputError: There is no state at `state`, or an option is invalid or makes the model degenerate.
        CommitConflictError: Other writers committed first on every attempt.
        CorruptStateError: A file of the state is missing or corrupt.

    >>> import sparkred, tempfile
    >>> table = {"id": [1, 2, 3], "a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": ["yes", "no", "no"]}
    >>> _ = sparkred.reduce(table, label="y", id="id", state=(state := tempfile.mkdtemp()))
    >>> sparkred.refit(state, ignore="b").reduct
    ['a']
    """
    return run_command(RefitCommand, _run_refit, locals())


def _run_refit(command: RefitCommand) -> VersionResult:
    with open_context(command, command.costs) as context:
        return run_transaction(command.state, partial(_refit_and_commit, command, context))


def _refit_and_commit(command: RefitCommand, context: CommandContext, transaction: Transaction) -> VersionResult:
    """Refit the model of the base version of `transaction` with the options of `command`, and commit it."""
    base = transaction.base
    engine = context.engine
    content = base.content
    rows = base.stored_rows.live_dataset
    model = restore_model(base.load_model())
    option_changes = command.collect_option_changes()
    if command.costs is not None:
        all_columns = [*content.shape.types, *content.shape.unstored]
        option_changes["costs"] = read_costs(
            command.costs, all_columns, engine, ReadOptions(**content.shape.read_options)
        )
    if option_changes:
        model = _apply_option_changes(model, option_changes, content.shape)
    if command.missing:
        state_schema, rows = _apply_null_tokens(content.shape, rows, command.missing, engine)
        content = replace(content, shape=state_schema)

    model, revision = model.refit(rows, engine)
    if option_changes or command.missing:
        raise_if_degenerate(model)
    stored_model = model.to_stored_model_with_baseline()

    if command.missing:
        segments = write_all_rows(transaction.writer, content.shape, rows.partitions, engine)
        content = replace(content, segments=segments, tombstones=[])
    content = write_model(transaction.writer, content, stored_model, engine)
    new_state = transaction.commit_manifest(replace(base.manifest, content=content), "refit")
    return build_version_result(base, new_state, revision, context)


def _apply_option_changes(model: Model, option_changes: dict[str, Any], state_schema: StateSchema) -> Model:
    """Return `model` with new options and column roles. In `option_changes`, None resets an option to its default."""
    options = _merge_options(model.options, option_changes)
    roles = _reassign_roles(model.roles, options, option_changes, state_schema)
    # Drop a column from the stored `categorical` if it is now numeric, and vice versa.
    columns_by_type: dict[str, Any] = {}
    for attribute_type in ATTRIBUTE_TYPES:
        columns_by_type[attribute_type] = [
            name
            for name in getattr(options, attribute_type)
            if roles.forced.get(name, attribute_type) == attribute_type
        ]
    return replace(model, options=replace(options, **columns_by_type), roles=roles)


def _merge_options(stored_options: Any, option_changes: dict[str, Any]) -> Any:
    """Return `stored_options` with `option_changes`. Raise InputError if a change is invalid or has no effect."""
    options_class = type(stored_options)
    for name in option_changes:
        if name not in options_class.get_field_names():
            raise InputError(f"{format_flag(name)} does not apply to the type of model in this state. Omit it.")
    try:
        options = options_class(**asdict(stored_options) | option_changes)
        inapplicable_options = options.list_inapplicable_options()
        if isinstance(options, ReduceOptions):
            inapplicable_options.extend(options.iter_inapplicable_search_options())
        options.reject_options_if_set((name, reason) for name, reason in inapplicable_options if name in option_changes)
    except InputError as error:
        raise InputError(f"{error} The stored options also apply; pass --reset to restore their defaults.") from error
    return options


def _reassign_roles(
    old_roles: ColumnRoles, options: Any, option_changes: dict[str, Any], state_schema: StateSchema
) -> ColumnRoles:
    """Assign the column roles for `options`, in which `option_changes` have replaced the stored values."""
    ignored_columns = [name for name in old_roles.carried if old_roles.left_out.get(name) == IGNORED_REASON]
    passthrough_columns = [name for name in old_roles.carried if name not in ignored_columns]
    column_options = _resolve_column_options(old_roles, ignored_columns, option_changes, state_schema)
    resolved_options = replace(options, label=old_roles.label, id=old_roles.id, **column_options)
    empty_dataset = Dataset("the state", pa.schema(state_schema.types), [], state_schema.declared)
    roles = assign_roles(empty_dataset, resolved_options, passthrough_columns)

    # Ignored columns stay in the state, so that a later refit can use them again.
    non_attribute_columns = dict.fromkeys([*passthrough_columns, *column_options["ignore"]])
    unstored_reasons = {name: reason for name, reason in old_roles.left_out.items() if name not in state_schema.types}
    return replace(
        roles,
        carried=[name for name in non_attribute_columns if name in roles.left_out],
        left_out=unstored_reasons | roles.left_out,
        measured=old_roles.measured,
    )


def _resolve_column_options(
    old_roles: ColumnRoles, ignored_columns: list[str], option_changes: dict[str, Any], state_schema: StateSchema
) -> dict[str, Any]:
    """Return the value of each option that names columns: from `option_changes` if it is there, else from `old_roles`.

    The stored options are not used, because they may name columns by index, or columns that no longer exist.
    """
    column_options: dict[str, Any] = {
        "keep": old_roles.keep,
        "ignore": ignored_columns,
        "group": old_roles.group,
        "weight": old_roles.weight,
    }
    for attribute_type in ATTRIBUTE_TYPES:
        column_options[attribute_type] = [
            name for name in old_roles.named if old_roles.forced.get(name) == attribute_type
        ]
    for option_name in column_options:
        if option_name in option_changes:
            column_options[option_name] = _find_stored_columns(option_name, option_changes[option_name], state_schema)

    changed_types = [attribute_type for attribute_type in ATTRIBUTE_TYPES if attribute_type in option_changes]
    for changed_type in changed_types:
        other_type = "numeric" if changed_type == "categorical" else "categorical"
        if other_type in changed_types:
            # Keep the patterns, so that `assign_roles` can prefer an exact name in one option to a glob in the other.
            patterns = option_changes[changed_type] or ()
            column_options[changed_type] = [pattern for pattern in patterns if pattern not in state_schema.unstored]
        else:
            retyped_columns = column_options[changed_type]
            column_options[other_type] = [name for name in column_options[other_type] if name not in retyped_columns]
    return column_options


def _find_stored_columns(option_name: str, value: Any, state_schema: StateSchema) -> list[str] | str | None:
    """Return the stored columns that the `value` of an option matches; for a single-column option, the first or None.

    Raises:
        InputError: `value` matches only columns that are not stored, and the option is not `ignore`.
    """
    is_single_column = option_name in SINGLE_COLUMN_OPTIONS
    patterns = [value] if is_single_column and value else value or ()
    flag = format_flag(option_name)
    matched_columns = find_columns(patterns, [*state_schema.types, *state_schema.unstored], flag)
    stored_columns = [name for name in matched_columns if name in state_schema.types]
    if matched_columns and not stored_columns and option_name != "ignore":
        raise InputError(
            f"{flag} names {matched_columns[0]!r}, which is not stored. Add it with `sparkred update --add-columns`."
        )
    return next(iter(stored_columns), None) if is_single_column else stored_columns


def _apply_null_tokens(
    state_schema: StateSchema, rows: Dataset, entries: NameList, engine: Engine
) -> tuple[StateSchema, Dataset]:
    """Apply the `entries` of the option `missing`, each of which is TOKEN or COLUMN=TOKEN.

    Returns:
        `state_schema` with the tokens added to its read options, and `rows` with the tokens replaced by null.
    """
    all_columns = [*state_schema.types, *state_schema.unstored]
    # A token without a column would replace the default tokens, whereas `*=TOKEN` adds to them.
    null_tokens = [entry if entry.find("=") > 0 else f"*={entry}" for entry in entries]
    null_tokens = resolve_missing_positions(null_tokens, all_columns)
    read_options = ReadOptions(missing=null_tokens)
    check_null_token_columns(read_options, all_columns)

    value_columns = [name for name in state_schema.types if name not in state_schema.unique_columns]
    converted_rows = convert_dataset(
        replace(rows, schema=rows.project_schema(value_columns)), ReadSpec(read_options), engine
    )
    all_tokens = list(dict.fromkeys([*state_schema.read_options.get("missing", ()), *null_tokens]))
    new_schema = replace(state_schema, read_options=state_schema.read_options | {"missing": all_tokens})
    return new_schema, replace(rows, partitions=converted_rows.partitions)

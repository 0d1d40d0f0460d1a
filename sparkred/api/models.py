"""Create the model of a reduct, a selection or rules: fit it to a table, or restore it from a state."""

from dataclasses import replace
from typing import Any

from sparkred.api.context import open_context
from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.dataset import Dataset
from sparkred.model import Model
from sparkred.model.costs import read_costs
from sparkred.model.summary import RulesSummary, SelectionSummary, StoredModel
from sparkred.options.commands import ReduceCommand, RulesCommand, SelectCommand
from sparkred.options.model import ReduceOptions, RuleOptions, SelectOptions
from sparkred.options.read import ReadOptions
from sparkred.phases import track_phase
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.reduction.model import ReductModel
from sparkred.selection.model import SelectionModel
from sparkred.state.create import StateInitializer, reject_existing_state
from sparkred.state.merge.column_patterns import resolve_missing_positions

ModelOptions = ReduceOptions | SelectOptions | RuleOptions


@track_phase("search")
def fit_model(
    dataset: Dataset, roles: ColumnRoles, options: ModelOptions, engine: Engine, incremental: bool = False
) -> Model:
    """Fit a model to `dataset` from scratch. The type of `options` selects the type of model.

    If `incremental` is true, a reduct also computes the pair states that updates need. The last column of `dataset`
    must then contain the row ids.
    """
    if isinstance(options, SelectOptions):
        return SelectionModel.fit(dataset, roles, options, engine)
    if isinstance(options, RuleOptions):
        from sparkred.induction.model import RulesModel

        return RulesModel.fit(dataset, roles, options, engine)
    return ReductModel.fit(dataset, roles, options, engine, incremental)


def restore_model(stored_model: StoredModel) -> Model:
    """Rebuild the model that a state stores as `stored_model`."""
    summary = stored_model.summary
    if isinstance(summary, SelectionSummary):
        return SelectionModel.from_summary(summary)
    if isinstance(summary, RulesSummary):
        from sparkred.induction.model import RulesModel

        return RulesModel.from_summary(summary)
    return ReductModel.from_summary(summary, stored_model.pair_states)


def run_fit_command(
    command: ReduceCommand | SelectCommand | RulesCommand,
    options: ModelOptions,
    inherited_read_options: ReadOptions | None = None,
) -> Any:
    """Fit a model with `options` to the input of `command`, and create a state if `command.state` is set.

    `inherited_read_options`, if any, replaces the read options of `command`.

    Returns:
        The result of `reduce`, `select` or `rules`. Its `version` is None if no state was created.
    """
    if command.state is not None:  # fail before the input is read
        if command.id is None:
            raise InputError("--state requires --id, so that later batches can identify rows. Pass --id COL.")
        reject_existing_state(command.state)

    with open_context(command, command.data, getattr(options, "costs", None)) as context:
        dataset, roles = context.open_input(command, read_options=inherited_read_options)
        read_options = dataset.read_options
        if not isinstance(options, RuleOptions):
            costs = read_costs(options.costs, dataset.schema.names, context.engine, read_options)
            options = replace(options, costs=costs)
        if command.state is None:
            model = raise_if_degenerate(fit_model(dataset, roles, options, context.engine))
            result = replace(model.result, version=None)
        else:
            if read_options.missing:
                null_tokens = resolve_missing_positions(read_options.missing, dataset.schema.names)
                read_options = replace(read_options, missing=null_tokens)
            initializer = StateInitializer.from_dataset(
                command.state, dataset, roles, read_options, context.engine, command
            )
            result = _fit_and_commit_model(initializer, roles, options, context.engine)
        timings = context.measure_timings(result.seconds.search)
        return replace(result, read_options=read_options.get_non_default_values(), seconds=timings)


def _fit_and_commit_model(
    initializer: StateInitializer, roles: ColumnRoles, options: ModelOptions, engine: Engine
) -> Any:
    """Fit a model to the rows of `initializer`, commit both as version 1 of a state, and return the model's result."""
    model = raise_if_degenerate(fit_model(initializer.dataset_with_row_ids, roles, options, engine, incremental=True))
    model = replace(model, roles=model.roles.exclude_columns(model.result.left_out))
    state = initializer.commit_first_version(model.roles, model.to_stored_model_with_baseline(), engine)
    return replace(model.result, version=state.version, source_version=state.content.source_version)


def raise_if_degenerate(model: Model) -> Model:
    """Return `model`, or raise its `degenerate_reason` as an `InputError` if it has one."""
    if model.degenerate_reason:
        raise InputError(model.degenerate_reason)
    return model

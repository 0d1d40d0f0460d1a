"""Fit or update a selection on an encoded table, build its result, and estimate its cost."""

from collections.abc import Sequence
from dataclasses import replace

from sparkred.engine.base import Engine
from sparkred.engine.memory import PROCESS_OVERHEAD_BYTES
from sparkred.errors import InputError
from sparkred.model.costs import AttributeCosts, add_cost_fields
from sparkred.options.model import SelectOptions
from sparkred.preprocessing.encoder import PREPROCESS_SECONDS_PER_VALUE, EncodedTable
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.progress import Stopwatch
from sparkred.results.base import Timings
from sparkred.results.columns import DROP_KIND_COPY, DROP_KIND_COST, DROP_KIND_REDUNDANT, DropReason
from sparkred.results.formatting import format_count
from sparkred.results.reduce import DryRunEstimate
from sparkred.results.select import AttributeSwap, SelectResult, SelectStep
from sparkred.selection.budget import Budget, create_budget
from sparkred.selection.diagnostics import add_diagnostics
from sparkred.selection.incremental import SwapCandidate, apply_significant_swaps, choose_whole_list
from sparkred.selection.power import has_statistical_power
from sparkred.selection.predictors import Predictors, compute_default_sample_size, create_scorer
from sparkred.selection.scorer import CRITICAL_Z_SCORE, AttributeScorer
from sparkred.selection.search import (
    ForwardSelection,
    SelectedAttribute,
    find_priced_out_attributes,
    rank_attributes,
    search_within_budget,
)
from sparkred.selection.stability import estimate_stability

# The cost model of a dry run. The times are fitted to the runs in docs/benchmarks.md.
SCORING_SECONDS_PER_VALUE = 5e-8  # per value of the sample, at each step
NEIGHBOR_MODEL_SECONDS_PER_STEP = 0.04
EXPECTED_SELECTED_COUNT = 10  # the assumed number of steps if `top` is not set
TABLE_BYTES_PER_VALUE = 16
SAMPLE_BYTES_PER_VALUE = 24

REASON_OVER_BUDGET = DropReason(DROP_KIND_COST, "over budget: it helps to predict the label")


def _prepare_search(
    table: EncodedTable, roles: ColumnRoles, options: SelectOptions
) -> tuple[AttributeScorer, list[int], Budget | None]:
    """Validate `options` against `table`, and return a scorer, the indices of `roles.keep`, and any budget."""
    kept_attributes = table.resolve_attribute_indices(roles.keep, "--keep")
    if options.top is not None and len(kept_attributes) > options.top:
        raise InputError(f"--keep names {len(kept_attributes)} columns, more than --top {options.top}. Increase --top.")
    budget = create_budget(options, table.profile.attribute_names, kept_attributes)
    return create_scorer(table, roles, options.seed, options.sample), kept_attributes, budget


def _describe_stop_reason(
    selection: ForwardSelection,
    steps: Sequence[SelectStep],
    scorer: AttributeScorer,
    top: int | None,
    is_over_budget: bool,
) -> str:
    """Return the message that explains why `selection` ended after `steps`.

    `is_over_budget` is whether a predictor was left out for its cost.
    """
    if top is None:
        if is_over_budget:
            return "No other column that adds to the prediction fits in --budget."
        if len(steps) == scorer.attribute_count:
            return "Every attribute is selected."
        scores = scorer.score_candidates(selection.feature_weights)
        if (scores.significant_mask & scorer.build_candidate_mask(selection.feature_weights)).any():
            return "No other column adds enough to be selected."
        message = "No other column beats chance." if steps else "No column beats chance."
        if not has_statistical_power(scorer):
            message += " The labels are too few to detect a weak predictor. Set --top to rank the columns anyway."
        return message
    if len(steps) == top:
        message = f"Reached --top {top}."
    elif len(steps) < scorer.attribute_count:
        message = "No other column fits in --budget."
    else:
        message = f"The table has only {format_count(scorer.attribute_count, 'attribute')}."
    insignificant_count = sum(not (step.beats_chance or step.kept) for step in steps)
    if insignificant_count:
        message += f" Of these, {insignificant_count:,} did not beat chance."
    return message


def _build_select_result(
    selection: ForwardSelection,
    scorer: AttributeScorer,
    table: EncodedTable,
    roles: ColumnRoles,
    options: SelectOptions,
    kept_attributes: Sequence[int],
    budget: Budget | None,
) -> SelectResult:
    """Convert `selection` to a result, computing each attribute's gain and stability, and the diagnostics."""
    names = table.profile.attribute_names
    gains = selection.compute_attribute_gains(scorer)
    selected_attributes = list(selection.feature_weights)
    costs = None if options.costs is None else AttributeCosts.from_mapping(options.costs, names)
    priced_out = find_priced_out_attributes(scorer, selection, kept_attributes, options.top, budget) if budget else []

    def build_step(index: int, entry: SelectedAttribute) -> SelectStep:
        estimate = estimate_stability(scorer, selection.feature_weights, entry.attribute, budget)
        return SelectStep(
            attribute=names[entry.attribute],
            gain=gains[entry.attribute],
            score=entry.score,
            evidence=entry.adjusted_z_score,
            beats_chance=entry.is_significant,
            stability=estimate.stability,
            runner_up=None if estimate.runner_up is None else names[estimate.runner_up],
            together_with=[names[partner] for partner in entry.interaction_partners],
            kept=entry.attribute in kept_attributes,
            cost=costs.compute_marginal_costs(selected_attributes[:index]).item(entry.attribute) if costs else None,
        )

    steps = [build_step(index, entry) for index, entry in enumerate(selection.selected)]
    result = SelectResult(
        reasons={step.attribute: step.reason for step in steps},
        selected=[step.attribute for step in steps],
        steps=steps,
        stopped=_describe_stop_reason(selection, steps, scorer, options.top, bool(priced_out)),
        chance_level=CRITICAL_Z_SCORE,
        rows=table.row_count,
        labelled_rows=int(table.label_counts[1:].sum()),
        scored_rows=scorer.sample.row_count,
        measured=table.profile.is_regression_target,
        attributes=table.profile.to_attribute_infos(),
        label=table.profile.label,
        id=roles.id,
        left_out=table.profile.exclusion_reasons,
        options=options.get_non_default_values(),
    )
    predictors = Predictors(scorer, selection.feature_weights, selected_attributes)
    result = add_diagnostics(result, table, roles, selected_attributes, predictors, default_reason="")
    cost_reasons = {
        names[attribute]: REASON_OVER_BUDGET
        for attribute in priced_out
        if result.dropped[names[attribute]].kind not in (DROP_KIND_COPY, DROP_KIND_REDUNDANT)
    }
    return add_cost_fields(replace(result, dropped=result.dropped | cost_reasons), options.costs)


def fit_selection(table: EncodedTable, roles: ColumnRoles, options: SelectOptions) -> SelectResult:
    """Select the attributes of `table` that best predict its label, under `options`.

    Raises:
        DegenerateTargetError: The labeled rows have nothing to predict.
    """
    stopwatch = Stopwatch()
    with stopwatch.measure_time():
        scorer, kept_attributes, budget = _prepare_search(table, roles, options)
        selection = search_within_budget(scorer, kept_attributes, options.top, budget)
        result = _build_select_result(selection, scorer, table, roles, options, kept_attributes, budget)
    return replace(result, seconds=Timings(stopwatch.elapsed_seconds))


def _build_swap_record(swap: SwapCandidate, attribute_names: Sequence[str], obsolete_names: list[str]) -> AttributeSwap:
    """Convert `swap` to a result record with column names and a reason.

    `obsolete_names` are previously selected columns that are no longer attributes. If `swap` removes no attribute, the
    first of them is popped and reported as the one that was replaced.
    """
    added_name = None if swap.added is None else attribute_names[swap.added]
    improvement = (
        f"the new list removes {swap.gain_difference:.1%} more of the loss ({swap.z_score:.1f} standard errors)"
    )
    if swap.removed is not None:
        removed_name = attribute_names[swap.removed]
        change = f"{added_name!r} replaces {removed_name!r}" if added_name else f"{removed_name!r} frees budget"
        reason = f"{change}: {improvement}."
    elif obsolete_names:
        removed_name = obsolete_names.pop(0)
        reason = f"{added_name!r} replaces {removed_name!r}, which is no longer an attribute."
    else:
        removed_name = None
        reason = f"{added_name!r} joins the list: {improvement}."
    return AttributeSwap(added_name, removed_name, swap.gain_difference, swap.z_score, reason)


def update_selection(
    table: EncodedTable, roles: ColumnRoles, previous_names: Sequence[str], options: SelectOptions
) -> SelectResult:
    """Update the selection `previous_names` for the changed `table`, replacing a column only with a clearly better one.

    In the result's `selected`, columns keep their positions and a new column takes that of the one it replaces, so
    without swaps it equals `previous_names`. The result's `steps` are ranked on the changed table.
    """
    names = table.profile.attribute_names
    stopwatch = Stopwatch()
    with stopwatch.measure_time():
        scorer, kept_attributes, budget = _prepare_search(table, roles, options)
        previous_attributes = [names.index(name) for name in previous_names if name in names]
        new_selection = search_within_budget(scorer, kept_attributes, options.top, budget)
        attributes, swaps = apply_significant_swaps(
            scorer, new_selection, previous_attributes, kept_attributes, options.top
        )
        if budget and not budget.covers_attributes(attributes):
            attributes, swaps = choose_whole_list(scorer, new_selection, previous_attributes, budget)
        selection = rank_attributes(scorer, new_selection.interactions, kept_attributes, attributes)
        result = _build_select_result(selection, scorer, table, roles, options, kept_attributes, budget)
    obsolete_names = [name for name in previous_names if name not in names]
    swap_records = [_build_swap_record(swap, names, obsolete_names) for swap in swaps]
    replacements = {record.removed: record.added for record in swap_records}
    ordered_names = [replacements.get(name, name) for name in previous_names] + result.selected
    selected_names = [name for name in dict.fromkeys(ordered_names) if name in result.selected]
    summary = f"{format_count(len(swaps), 'change')} to the list." if swaps else "No other column is clearly better."
    timings = Timings(stopwatch.elapsed_seconds)
    return replace(result, selected=selected_names, swaps=swap_records, stopped=summary, seconds=timings)


def build_empty_select_result(
    table: EncodedTable, roles: ColumnRoles, options: SelectOptions, stop_reason: str
) -> SelectResult:
    """Return a result without selected columns, for a `table` that cannot be scored because of `stop_reason`."""
    return SelectResult(
        selected=[],
        steps=[],
        stopped=stop_reason,
        chance_level=0.0,
        rows=table.row_count,
        labelled_rows=table.profile.labeled_row_count,
        scored_rows=0,
        attributes=table.profile.to_attribute_infos(),
        label=table.profile.label,
        id=roles.id,
        left_out=table.profile.exclusion_reasons,
        options=options.get_non_default_values(),
    )


def _count_scored_values(profile: Profile, sample_size: int | None) -> int:
    """Return rows times attributes for a sample of at most `sample_size` labeled rows, or of the default size."""
    attribute_count = len(profile.attributes)
    row_count = min(profile.labeled_row_count, sample_size or compute_default_sample_size(profile))
    return attribute_count * row_count


def estimate_scoring_seconds(profile: Profile, top: int | None = None, sample_size: int | None = None) -> float:
    """Estimate the time to select `top` attributes on `sample_size` rows of a table with `profile`."""
    step_count = min(top or EXPECTED_SELECTED_COUNT, len(profile.attributes))
    additive_model_seconds = _count_scored_values(profile, sample_size) * SCORING_SECONDS_PER_VALUE
    return step_count * (additive_model_seconds + NEIGHBOR_MODEL_SECONDS_PER_STEP)


def estimate_selection_cost(row_count: int, profile: Profile, options: SelectOptions, engine: Engine) -> DryRunEstimate:
    """Estimate the time and memory to preprocess `row_count` rows on `engine`, and to score a sample on the driver."""
    attribute_count = len(profile.attributes)
    value_count = row_count * attribute_count
    preprocessing_seconds = value_count * PREPROCESS_SECONDS_PER_VALUE / engine.parallelism
    seconds = preprocessing_seconds + estimate_scoring_seconds(profile, options.top, options.sample)
    table_bytes = min(engine.memory_bytes, TABLE_BYTES_PER_VALUE * value_count)
    sample_bytes = SAMPLE_BYTES_PER_VALUE * _count_scored_values(profile, options.sample)
    memory_bytes = PROCESS_OVERHEAD_BYTES + table_bytes + sample_bytes
    return DryRunEstimate(row_count, attribute_count, "sampled", seconds, memory_bytes, "")

"""Search an encoded table for a reduct, either from scratch or from the reduct before a batch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset
from sparkred.model.costs import AttributeCosts
from sparkred.options.model import MAX_EXACT_SEARCH_ROWS, ReduceOptions
from sparkred.pairs.sampling import SampledPairCounter
from sparkred.pairs.warmup import warm_up_kernels
from sparkred.pairs.witnesses import WitnessPairs
from sparkred.phases import track_phase
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.encoder import EncodedTable, encode_dataset, profile_and_encode
from sparkred.preprocessing.pool import MAX_ROWS_WITHOUT_POOL, profile_and_sample, sample_change
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.progress import Stopwatch
from sparkred.reduction.cost_model import log_cost_estimate
from sparkred.reduction.cost_search import CostSearch, find_cheap_reduct, measure_steps
from sparkred.reduction.criteria import create_exact_criterion, create_sampled_criterion, select_forward_on_sample
from sparkred.reduction.greedy import GreedyResult, ReductCriterion, find_reduct, update_reduct
from sparkred.reduction.pair_coverage import PairCoverage, SampledPairCoverage
from sparkred.reduction.pair_states import PairStates, create_incremental_criteria
from sparkred.reduction.preconditions import find_degenerate_reason_after_search, find_degenerate_reason_before_search
from sparkred.reduction.result_builder import build_reduce_result
from sparkred.reduction.search_start import describe_search_start
from sparkred.results.base import Timings
from sparkred.results.reduce import ReduceResult
from sparkred.selection.predictors import Predictors, find_predictors

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReductSearchResult:
    """A finished search.

    Attributes:
        table: The table that was searched.
        criterion: The criterion, whose counters still cache every count of the search.
        reduct: The indices of the selected attributes.
        result: The result for the user.
        degenerate_reason: Why the reduct is meaningless, or None if it is valid.
        neighbor_counts: The per-row neighbor counts for `reduct`, if the search computed them.
    """

    table: EncodedTable
    criterion: ReductCriterion
    reduct: list[int]
    result: ReduceResult
    degenerate_reason: str | None
    neighbor_counts: Dataset | None = None


def _is_guided_proof(options: ReduceOptions, row_count: int) -> bool:
    return options.coverage == 1 and options.is_guided(row_count)


def prepare_table(dataset: Dataset, roles: ColumnRoles, options: ReduceOptions, engine: Engine) -> EncodedTable:
    """Load the kernels, profile `dataset`, and encode or sample it for a search with `options`."""
    is_guided_proof = _is_guided_proof(options, dataset.row_count)
    warm_up_kernels(engine, searches_on_driver=is_guided_proof and dataset.row_count > MAX_ROWS_WITHOUT_POOL)
    # Any other search encodes all rows, but its predictors must come from the same sample as those of `select`.
    if is_guided_proof or options.method_spec.keeps_predictors:
        return profile_and_sample(dataset, roles, options, engine)
    return profile_and_encode(dataset, roles, options, engine)


def should_sample_change(row_count: int, roles: ColumnRoles, options: ReduceOptions) -> bool:
    """Return whether an update that leaves `row_count` rows draws a pool. A weighted sample needs all rows encoded."""
    return _is_guided_proof(options, row_count) and row_count > MAX_ROWS_WITHOUT_POOL and roles.weight is None


@track_phase("profile")
def prepare_change(
    change: ChangeSet[Dataset],
    profile: Profile,
    pair_states: PairStates,
    roles: ColumnRoles,
    uses_pool: bool,
    engine: Engine,
) -> tuple[ChangeSet[EncodedTable], WitnessPairs]:
    """Load the kernels, and sample `change` if `uses_pool`, or else encode it by `profile`.

    Returns:
        The tables of `change`, and the witnesses of `pair_states` that it retains.
    """
    warm_up_kernels(engine, searches_on_driver=uses_pool)
    row_pairs = pair_states.locate_witnesses(change.retained, engine)
    witness_rows = None
    if uses_pool:
        tables, witness_rows = sample_change(change, profile, roles, np.unique(row_pairs), engine)
    else:
        tables = ChangeSet(
            retained=encode_dataset(change.retained, profile, engine),
            removed=encode_dataset(change.removed, profile, engine),
            added=encode_dataset(change.added, profile, engine),
        )
    return tables, WitnessPairs.from_row_pairs(tables.retained, row_pairs, witness_rows)


def search_full(
    table: EncodedTable, roles: ColumnRoles, options: ReduceOptions, fallback_reduct: Sequence[str] = ()
) -> ReductSearchResult:
    """Search `table` for a reduct from scratch, starting with the attributes in `roles.keep` and any predictors.

    If the table is degenerate for a positive region criterion, the result has `fallback_reduct` as its reduct.
    """
    keep_indices = table.resolve_attribute_indices(roles.keep, "--keep")
    costs = _resolve_costs(table, options)
    log_cost_estimate(table, options)
    is_guided = options.is_guided(table.row_count)
    logger.debug(
        "Search plan: %s, for --method %s and --search %s on %d rows. `auto` is exact up to %d rows.",
        "guided" if is_guided else "exact",
        options.method,
        options.search,
        table.row_count,
        MAX_EXACT_SEARCH_ROWS,
    )
    degenerate_reason = None
    stopwatch = Stopwatch()
    with stopwatch.measure_time():
        predictors = find_required_predictors(table, roles, options)
        required = _append_predictors(keep_indices, predictors)
        if is_guided and costs is None:
            sample = SampledPairCounter(table, options.coverage, options.seed)
            criterion, selected, steps = select_forward_on_sample(sample, options, required)
            greedy_result = find_reduct(criterion, selected, required, steps)
        else:
            criterion = create_exact_criterion(table, options)
            degenerate_reason = find_degenerate_reason_before_search(criterion, table, roles.id)
            if degenerate_reason:
                greedy_result = GreedyResult(_find_attribute_indices(table, fallback_reduct))
            elif costs:
                criterion, greedy_result = find_cheap_reduct(table, criterion, costs, options, keep_indices, required)
            else:
                greedy_result = find_reduct(criterion, required, required)
        degenerate_reason = degenerate_reason or find_degenerate_reason_after_search(criterion, table)

    is_estimate = isinstance(criterion, SampledPairCoverage)
    skip_witness_search_for = required if is_estimate else _append_predictors([], predictors)
    search_mode = "guided" if is_guided else "exact"
    result = build_reduce_result(
        criterion, greedy_result, table, roles, options, predictors, search_mode, skip_witness_search_for
    )
    started_from = describe_search_start(table, roles, options, predictors, is_update=False)
    result = _finalize_result(result, started_from, degenerate_reason, stopwatch)
    return ReductSearchResult(table, criterion, greedy_result.reduct, result, degenerate_reason)


def search_incremental(
    change: ChangeSet[EncodedTable],
    previous_result: ReduceResult,
    pair_states: PairStates,
    witnesses: WitnessPairs,
    roles: ColumnRoles,
    options: ReduceOptions,
) -> ReductSearchResult:
    """Update the reduct of `previous_result` for `change` with WIDIAR, reusing `pair_states` and `witnesses`.

    A reduct that was an estimate remains one as long as a sample proves its coverage, unless `options.search` is
    "exact".
    """
    table = change.final
    costs = _resolve_costs(table, options)
    previous_reduct = _find_attribute_indices(table, previous_result.reduct)
    previous_names = {attribute.name for attribute in previous_result.attributes}
    has_new_attributes = not previous_names.issuperset(table.profile.attribute_names)
    has_retired_attributes = not previous_names.issubset(table.profile.attribute_names)
    degenerate_reason = None
    neighbor_counts = None

    stopwatch = Stopwatch()
    with stopwatch.measure_time():
        predictors = find_required_predictors(table, roles, options, previous_result)
        required = _append_predictors(_find_attribute_indices(table, roles.keep), predictors)
        initial_attributes = _append_predictors(previous_reduct, predictors)

        def repair_reduct(
            create_retained_criterion: Callable[[], ReductCriterion], final_criterion: ReductCriterion
        ) -> GreedyResult:
            if costs:
                reduct = CostSearch(final_criterion, costs, required).repair_set(initial_attributes)
                return GreedyResult(reduct, measure_steps(final_criterion, reduct, initial_attributes))
            if has_new_attributes or has_retired_attributes:
                # The previous reduct may not satisfy the criterion on the retained rows, so it cannot be pruned there.
                return find_reduct(final_criterion, initial_attributes, required)
            return update_reduct(initial_attributes, create_retained_criterion, final_criterion, required)

        criterion: ReductCriterion | None = None
        if previous_result.is_estimate and options.search != "exact":
            criterion = create_sampled_criterion(table, options)
            greedy_result = repair_reduct(lambda: create_sampled_criterion(change.retained, options), criterion)
        if criterion is None or not criterion.is_satisfied(greedy_result.reduct):
            criteria = create_incremental_criteria(
                change,
                pair_states,
                witnesses,
                options,
                previous_reduct,
                has_new_attributes,
                has_retired_attributes,
                previous_result.has_estimated_counts,
            )
            criterion = criteria.final
            degenerate_reason = find_degenerate_reason_before_search(criterion, table, roles.id)
            if degenerate_reason:
                greedy_result = GreedyResult(previous_reduct)
            else:
                greedy_result = repair_reduct(lambda: criteria.retained, criterion)
            if greedy_result.reduct == previous_reduct:
                neighbor_counts = criteria.neighbor_counts
        degenerate_reason = degenerate_reason or find_degenerate_reason_after_search(criterion, table)

    search_mode = "guided" if isinstance(criterion, PairCoverage) and criterion.has_estimated_counts else "exact"
    result = build_reduce_result(
        criterion, greedy_result, table, roles, options, predictors, search_mode, skip_witness_search_for=required
    )
    started_from = describe_search_start(table, roles, options, predictors, is_update=True)
    result = _finalize_result(result, started_from, degenerate_reason, stopwatch)
    return ReductSearchResult(table, criterion, greedy_result.reduct, result, degenerate_reason, neighbor_counts)


def find_required_predictors(
    table: EncodedTable, roles: ColumnRoles, options: ReduceOptions, previous_result: ReduceResult | None = None
) -> Predictors | None:
    """Find the attributes of `table` that predict the label, starting from `previous_result` in an update.

    Return None if the method in `options` does not keep predictors, or if the table has nothing to predict.
    """
    if not options.method_spec.keeps_predictors:
        return None
    keep_indices = table.resolve_attribute_indices(roles.keep, "--keep")
    if previous_result is None:
        return find_predictors(table, roles, options.seed, keep_indices)
    previous_predictors = _find_attribute_indices(table, previous_result.predictors)
    previous_unconfirmed = _find_attribute_indices(table, previous_result.unconfirmed)
    return find_predictors(table, roles, options.seed, keep_indices, previous_predictors, previous_unconfirmed)


def _resolve_costs(table: EncodedTable, options: ReduceOptions) -> AttributeCosts | None:
    return None if options.costs is None else AttributeCosts.from_mapping(options.costs, table.profile.attribute_names)


def _find_attribute_indices(table: EncodedTable, names: Sequence[str]) -> list[int]:
    """Return the index of each of `names` among the attributes of `table`, skipping names that are not attributes."""
    attribute_names = table.profile.attribute_names
    return [attribute_names.index(name) for name in names if name in attribute_names]


def _append_predictors(attributes: list[int], predictors: Predictors | None) -> list[int]:
    """Return `attributes` followed by the significant and the unconfirmed `predictors`, without duplicates."""
    required_attributes = predictors.required_attributes if predictors else ()
    return list(dict.fromkeys([*attributes, *required_attributes]))


def _finalize_result(
    result: ReduceResult, started_from: str, degenerate_reason: str | None, stopwatch: Stopwatch
) -> ReduceResult:
    """Add `started_from` and the search time to `result`, and make any `degenerate_reason` its stop reason."""
    stop_reason = degenerate_reason or result.stopped
    return replace(result, started_from=started_from, stopped=stop_reason, seconds=Timings(stopwatch.elapsed_seconds))

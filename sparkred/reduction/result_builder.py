"""Convert the outcome of a search into a `ReduceResult`, with names, statistics, witnesses and explanations."""

from collections.abc import Collection
from dataclasses import replace

from sparkred.io.lookup import read_ids_and_values
from sparkred.model.costs import add_cost_fields
from sparkred.options.base import IdColumns
from sparkred.options.methods import PAIR_TYPE_NAMES
from sparkred.options.model import ReduceOptions
from sparkred.pairs.blocks import LABELED_PAIRS, PAIR_TYPES, UNLABELED_PAIRS
from sparkred.pairs.counter import PairCounter
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.reduction.criteria import get_counted_pair_types, unpack_criterion
from sparkred.reduction.greedy import GreedyResult, GreedyStep, ReductCriterion, exclude_attribute
from sparkred.reduction.pair_coverage import ExactPairCoverage, PairCoverage, SampledPairCoverage
from sparkred.reduction.positive_region import PositiveRegionCriterion
from sparkred.results.formatting import format_count
from sparkred.results.reduce import PAIR_COUNT_FIELDS, PairCoverageInfo, ReduceResult, ReduceStep, WitnessInfo
from sparkred.results.tradeoff import TradeoffPoint
from sparkred.selection.diagnostics import add_diagnostics
from sparkred.selection.predictors import Predictors

# Values of `ReduceResult.reasons`. States and saved results store these texts, so they must not change.
SELECTION_REASON_KEEP = "named in --keep"
SELECTION_REASON_PREDICTOR = "predicts the label"
SELECTION_REASON_UNCONFIRMED = "ranks high, but the labels are too few to confirm it"
SELECTION_REASON_NONEMPTY_REDUCT = "a reduct has at least one attribute"
SELECTION_REASON_WITNESS = "needed to discern rows"
SELECTION_REASON_COVERAGE = "needed to reach the coverage"

NO_PAIR_COUNTS = [0] * len(PAIR_TYPES)


def _compute_fraction(count: int, total: int) -> float | None:
    """Return `count / total`, capped at 1 since either may be an estimate, or None if `total` is 0."""
    return min(1.0, count / total) if total else None


def _build_step_info(step: GreedyStep, attribute_names: list[str], discernible_counts: list[int]) -> ReduceStep:
    """Describe `step` by its attribute's name and its cumulative coverage of `discernible_counts`."""
    discerned_counts = step.discerned_counts or NO_PAIR_COUNTS
    return ReduceStep(
        attribute_names[step.attribute],
        step.gain,
        _compute_fraction(sum(discerned_counts), sum(discernible_counts)),
        _compute_fraction(discerned_counts[LABELED_PAIRS], discernible_counts[LABELED_PAIRS]),
        _compute_fraction(discerned_counts[UNLABELED_PAIRS], discernible_counts[UNLABELED_PAIRS]),
        step.positive_row_count,
        step.is_estimate,
    )


def _build_witness_infos(
    pair_coverage: PairCoverage,
    table: EncodedTable,
    id_column: IdColumns | None,
    reduct: list[int],
    skip_witness_search_for: Collection[int],
) -> dict[str, WitnessInfo]:
    """Return the row ids and values of one witness for each attribute of `reduct` that has one, by attribute name."""
    counter = pair_coverage.counter if isinstance(pair_coverage, ExactPairCoverage) else PairCounter(table)
    witnessed_names = []
    value_locations = []  # (column name, row index), two for each witness
    for attribute in reduct:
        pairs = counter.find_witnesses(attribute, reduct, allow_scan=attribute not in skip_witness_search_for)
        if len(pairs):
            name = table.profile.attribute_names[attribute]
            witnessed_names.append(name)
            value_locations += [(name, row_index) for row_index in pairs[0].tolist()]
    row_identifiers, values = read_ids_and_values(table.dataset, id_column, value_locations, table.engine)
    return {
        name: WitnessInfo(row_identifiers[2 * index : 2 * index + 2], values[2 * index : 2 * index + 2])
        for index, name in enumerate(witnessed_names)
    }


def _add_pair_statistics(
    result: ReduceResult, pair_coverage: PairCoverage, options: ReduceOptions, reduct: list[int]
) -> ReduceResult:
    """Return `result` with the numbers of discernible and conflicting pairs, and the coverage of `reduct`."""
    discernible_counts = pair_coverage.scale_to_population(pair_coverage.count_discernible())
    missed_counts = pair_coverage.scale_to_population(pair_coverage.count_missed_pairs(reduct))
    lower_bounds = None
    if isinstance(pair_coverage, SampledPairCoverage):
        lower_bounds = pair_coverage.compute_coverage_lower_bounds(reduct)

    pair_types = get_counted_pair_types(options)
    coverage_infos = {}
    for pair_type in pair_types:
        pair_count = discernible_counts[pair_type]
        missed_count = missed_counts[pair_type]
        coverage = _compute_fraction(pair_count - missed_count, pair_count)
        lower_bound = lower_bounds[pair_type] if lower_bounds else None
        coverage_infos[PAIR_TYPE_NAMES[pair_type]] = PairCoverageInfo(pair_count, missed_count, coverage, lower_bound)

    conflicting_count = None
    if LABELED_PAIRS in pair_types:
        indiscernible_counts = pair_coverage.scale_to_population(pair_coverage.counter.count_indiscernible())
        conflicting_count = indiscernible_counts[LABELED_PAIRS]
    return replace(
        result,
        pairs=sum(discernible_counts),
        kinds=coverage_infos,
        conflicting_pairs=conflicting_count,
        is_estimate=pair_coverage.is_estimate,
    )


def _add_region_statistics(
    result: ReduceResult, criterion: PositiveRegionCriterion, table: EncodedTable, reduct: list[int]
) -> ReduceResult:
    """Return `result` with the size of the positive region under `reduct`, and under `reduct` less each attribute."""
    region = criterion.counter.compute_region(reduct)
    target_size = criterion.compute_target_size()
    sizes_without_attribute = {
        table.profile.attribute_names[attribute]: criterion.compute_region_size(exclude_attribute(attribute, reduct))
        for attribute in reduct
    }
    labeled_row_count = int(table.label_counts[1:].sum())
    return replace(
        result,
        positive_rows=int(region.positive_count),
        positive_rows_of_all=target_size,
        positive_rows_without=sizes_without_attribute,
        dependency=_compute_fraction(int(region.positive_count), labeled_row_count),
        outvoted_rows=int(region.outvoted_count),
        excluded_rows=table.row_count - labeled_row_count,
    )


def _add_tradeoff(result: ReduceResult, alternatives: list[TradeoffPoint]) -> ReduceResult:
    """Return `result` with the `alternatives` that are cheaper than its reduct and not dominated, and the reduct."""
    coverage = min((info.coverage for info in result.kinds.values() if info.coverage is not None), default=1.0)
    reduct_point = TradeoffPoint(result.reduct, result.cost or 0.0, coverage)
    points: list[TradeoffPoint] = []
    for point in sorted(alternatives, key=lambda point: (point.cost, -(point.coverage or 0))):
        if point.cost < reduct_point.cost and (not points or (point.coverage or 0) > (points[-1].coverage or 0)):
            points.append(point)
    estimated = [*result.estimated, "tradeoff"] if result.search == "guided" else result.estimated
    return replace(result, tradeoff=[*points, reduct_point], estimated=estimated)


def _format_stop_reason(options: ReduceOptions, has_estimated_counts: bool) -> str:
    """Describe the stopping condition of the method in `options`."""
    if options.uses_neighborhoods:
        condition = "the positive region is at least as large as under all attributes"
        if options.method_spec.pair_types:
            condition += ", and every discernible unlabeled pair is discerned"
        return f"Stopped because {condition}."
    if options.coverage == 1:
        proof = "no other attribute can discern more" if has_estimated_counts else "exact counts prove it"
        return f"Stopped because every discernible pair is discerned; {proof}."
    evidence = "a sample shows, as an estimate, that" if has_estimated_counts else "exact counts show that"
    return f"Stopped because {evidence} at least {options.coverage} of the pairs of each type are discerned."


def _list_estimated_fields(greedy_result: GreedyResult, is_estimate: bool, has_estimated_counts: bool) -> list[str]:
    """Return the names of the result fields that come from a sample. The diagnostics always do."""
    field_names = []
    if is_estimate:
        field_names.append("reduct")
    if has_estimated_counts:
        field_names += PAIR_COUNT_FIELDS
    if any(step.is_estimate or has_estimated_counts for step in greedy_result.steps):
        field_names.append("steps")
    return [*field_names, "suspects", "dropped"]


def build_reduce_result(
    criterion: ReductCriterion,
    greedy_result: GreedyResult,
    table: EncodedTable,
    roles: ColumnRoles,
    options: ReduceOptions,
    predictors: Predictors | None,
    search_mode: str,
    skip_witness_search_for: Collection[int],
) -> ReduceResult:
    """Build the result of a search of `table`.

    Args:
        criterion: The criterion of the search, which provides the counts.
        greedy_result: The reduct and the steps.
        table: The table that was searched.
        roles: The role of each column.
        options: The options of the search.
        predictors: The attributes that predict the label, if the method keeps them.
        search_mode: "exact" or "guided".
        skip_witness_search_for: Attributes that get a witness only if one is already known. Searching for a witness
            that does not exist takes a full pass.
    """
    pair_coverage, region_criterion = unpack_criterion(criterion)
    attribute_names = table.profile.attribute_names
    reduct = greedy_result.reduct
    discernible_counts = NO_PAIR_COUNTS
    is_estimate = False
    has_estimated_counts = False
    if pair_coverage:
        discernible_counts = pair_coverage.scale_to_population(pair_coverage.count_discernible())
        is_estimate = pair_coverage.is_estimate
        has_estimated_counts = pair_coverage.has_estimated_counts
    predictor_attributes = predictors.significant_attributes if predictors else []
    unconfirmed_attributes = predictors.unconfirmed_attributes if predictors else []

    result = ReduceResult(
        reduct=[attribute_names[attribute] for attribute in reduct],
        predictors=[attribute_names[attribute] for attribute in predictor_attributes],
        unconfirmed=[attribute_names[attribute] for attribute in unconfirmed_attributes],
        steps=[_build_step_info(step, attribute_names, discernible_counts) for step in greedy_result.steps],
        pruned=[attribute_names[attribute] for attribute in greedy_result.pruned],
        stopped=_format_stop_reason(options, has_estimated_counts),
        method=options.method,
        search=search_mode,
        rows=table.row_count,
        labelled_rows=table.profile.labeled_row_count,
        delta=table.profile.delta,
        label=table.profile.label,
        id=roles.id,
        left_out=table.profile.exclusion_reasons,
        attributes=table.profile.to_attribute_infos(),
        options=options.get_non_default_values(),
        estimated=_list_estimated_fields(greedy_result, is_estimate, has_estimated_counts),
    )
    if pair_coverage:
        witnesses = _build_witness_infos(pair_coverage, table, roles.id, reduct, skip_witness_search_for)
        result = _add_pair_statistics(replace(result, witnesses=witnesses), pair_coverage, options, reduct)
    if region_criterion:
        result = _add_region_statistics(result, region_criterion, table, reduct)
    reasons = {name: _format_selection_reason(name, result, roles, options) for name in result.reduct}
    result = add_cost_fields(replace(result, reasons=reasons), options.costs)
    if greedy_result.alternatives:
        result = _add_tradeoff(result, greedy_result.alternatives)
    return add_diagnostics(result, table, roles, reduct, predictors, _format_redundancy_reason(options))


def _format_selection_reason(name: str, result: ReduceResult, roles: ColumnRoles, options: ReduceOptions) -> str:
    """Explain why the attribute `name` is in the reduct of `result`."""
    if name in roles.keep:
        return SELECTION_REASON_KEEP
    if name in result.predictors:
        return SELECTION_REASON_PREDICTOR
    if name in result.unconfirmed:
        return SELECTION_REASON_UNCONFIRMED
    size_without_attribute = result.positive_rows_without.get(name)
    if size_without_attribute is not None:
        if size_without_attribute < (result.positive_rows_of_all or 0):
            return f"without it the positive region has only {format_count(size_without_attribute, 'row')}"
        if not options.method_spec.pair_types:
            return SELECTION_REASON_NONEMPTY_REDUCT
    return SELECTION_REASON_WITNESS if options.coverage == 1 else SELECTION_REASON_COVERAGE


def _format_redundancy_reason(options: ReduceOptions) -> str:
    """Explain why the method in `options` does not need an attribute that is outside the reduct."""
    region_reason = "the positive region is as large without it"
    if not options.method_spec.pair_types:
        return region_reason
    if options.coverage < 1:
        return "the selected columns reach the coverage without it"
    if options.method_spec.preserves_positive_region:
        return f"the selected columns discern every unlabeled pair that it does, and {region_reason}"
    return "the selected columns discern every pair that it does"

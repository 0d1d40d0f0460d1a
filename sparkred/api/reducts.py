"""The public function `reducts`."""

import time
from functools import partial
from typing import Any

from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.errors import InputError
from sparkred.model.costs import AttributeCosts, read_costs
from sparkred.options.base import CostsInput, NameList, PathOrUri, to_exact_fraction
from sparkred.options.commands import InMemoryInput, ReductsCommand
from sparkred.options.model import ReduceOptions
from sparkred.pairs.counter import PairCounter
from sparkred.pairs.minimal_signatures import MinimalSignatureFinder, warm_up_signature_kernels
from sparkred.pairs.warmup import warm_up_kernels
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.progress import Stopwatch
from sparkred.reduction.cost_search import CostSearch, select_forward_by_cost
from sparkred.reduction.criteria import create_sampled_criterion
from sparkred.reduction.enumeration.auxiliary_attributes import add_auxiliary_attributes
from sparkred.reduction.enumeration.hitting_sets import SearchBudget, load_hitting_set_kernels
from sparkred.reduction.enumeration.ranker import ReductRanker, ReductRanking, find_core
from sparkred.reduction.enumeration.subsets import list_attribute_names
from sparkred.reduction.enumeration.weights import AttributeWeights
from sparkred.reduction.greedy import find_reduct, prune_redundant, select_forward
from sparkred.reduction.pair_coverage import ExactPairCoverage
from sparkred.reduction.preconditions import find_degenerate_reason_after_search
from sparkred.results.reducts import ReductsResult

# Converts `time_limit` to solver steps. A current core takes about 0.7 s for this many, so that the steps end the
# search before the clock does, and the result is repeatable.
STEPS_PER_SECOND = 450_000_000
UNIT_COSTS = {"*": 1}  # order reducts by size
TRIVIAL_CRITERION_MESSAGES = {
    "positive-region": "the positive region is empty",
    "generalized-decision": "every row has neighbors of every class",
}


@define_public_function(ReductsCommand)
def reducts(
    data: PathOrUri | InMemoryInput,
    costs: CostsInput | None = None,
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
    scaling: str = "robust",
    delta: float | None = None,
    lambda_: float = 0.6,
    preserve: str = "pairs",
    limit: int = 100,
    time_limit: float = 30.0,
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
) -> ReductsResult:
    """Find the core of `data`, and list its reducts: smallest first, or cheapest first by `costs`.

    The core is the set of attributes that are in every reduct. If labels conflict, `preserve` can require less than
    discerning every pair of rows. The columns of `keep` are in every listed set, and the rest of each set is minimal.
    Finding the core and one reduct takes about as long as `reduce`, or with `preserve` as `reduce` plus `regions`.
    Either `label` or `unlabelled=True` is required.

    Returns:
        A `ReductsResult`, with the `core`, the `reducts`, and whether the list is `complete` and its order `proven`.

    Raises:
        InputError: An option, the table or `costs` is invalid, or the table has nothing to preserve.
        StorageError: A file cannot be read.

    Examples:
        >>> import sparkred
        >>> table = {"a": list("ppqq"), "copy": list("rrss"), "b": list("tutu"), "y": ["yes", "no", "no", "no"]}
        >>> result = sparkred.reducts(table, label="y")
        >>> result.core, result.reducts
        (['b'], [['a', 'b'], ['b', 'copy']])
    """
    return run_command(ReductsCommand, _run_reducts, locals())


def _run_reducts(command: ReductsCommand) -> ReductsResult:
    """Enumerate the reducts of `command.data`, ranked by size or cost, and find the attributes that all contain."""
    command.validate_label_options()
    with open_context(command, command.data, command.costs) as context:
        table, roles = context.encode_input(command, command)
        attribute_names = table.profile.attribute_names
        required_attributes = table.resolve_attribute_indices(roles.keep, "--keep")
        entries = read_costs(command.costs, table.dataset.schema.names, context.engine, table.dataset.read_options)
        costs = AttributeCosts.from_mapping(UNIT_COSTS if entries is None else entries, attribute_names)
        warm_up_kernels(context.engine)
        warm_up_signature_kernels(context.engine)
        load_hitting_set_kernels()
        stopwatch = Stopwatch()
        with stopwatch.measure_time():
            core, ranking = _enumerate_reducts(command, table, required_attributes, costs)
        # Drop the synthetic attributes that --preserve appends after the table's own (see `add_auxiliary_attributes`).
        reduct_names = list_attribute_names(ranking.reducts, attribute_names)
        reduct_costs = None
        lower_bound: float = int(ranking.lower_bound)
        if entries is not None:
            reduct_indices = list_attribute_names(ranking.reducts, range(len(attribute_names)))
            reduct_costs = [costs.compute_total_cost(reduct) for reduct in reduct_indices]
            lower_bound = reduct_costs[0] if ranking.is_first_optimal else ranking.lower_bound
        return ReductsResult(
            core=[attribute_names[index] for index in core],
            reducts=reduct_names,
            costs=reduct_costs,
            complete=ranking.is_complete,
            proven=ranking.is_order_proven,
            first_is_optimal=ranking.is_first_optimal,
            lower_bound=lower_bound,
            keep=list(roles.keep),
            rows=table.row_count,
            attributes=list(attribute_names),
            delta=table.profile.delta,
            label=roles.label,
            id=roles.id,
            left_out=table.profile.exclusion_reasons,
            read_options=table.dataset.read_options.get_non_default_values(),
            seconds=context.measure_timings(stopwatch.elapsed_seconds),
            preserve=command.preserve,
        )


def _enumerate_reducts(
    command: ReductsCommand, table: EncodedTable, required_attributes: list[int], costs: AttributeCosts
) -> tuple[list[int], ReductRanking]:
    """Return the core of `table`, and its reducts that contain `required_attributes`, ranked by `costs`.

    Unless `command.preserve` is "pairs", the ranked reducts also contain auxiliary attributes. These are synthetic
    attributes that discern the pairs which the weaker criterion does not require a reduct to discern.
    """
    budget = SearchBudget(command.time_limit * STEPS_PER_SECOND, time.monotonic() + command.time_limit)
    coverage = _create_full_coverage(table)
    initial_reduct = _find_initial_reduct(
        coverage, table, required_attributes, None if command.costs is None else costs
    )
    if degenerate_reason := find_degenerate_reason_after_search(coverage, table):
        raise InputError(degenerate_reason)
    auxiliary_attributes: list[int] = []
    if command.preserve != "pairs":
        attribute_count = len(table.profile.attributes)
        table = add_auxiliary_attributes(table, command.preserve)
        auxiliary_attributes = list(range(attribute_count, len(table.profile.attributes)))
        coverage = _create_full_coverage(table)
        # Preserving all pairs is the stricter criterion, so its reduct only needs pruning.
        initial_reduct = prune_redundant(
            coverage, auxiliary_attributes + initial_reduct, auxiliary_attributes + required_attributes
        )
        if prune_redundant(coverage, initial_reduct, auxiliary_attributes) == auxiliary_attributes:
            raise InputError(
                f"Even with all attributes, {TRIVIAL_CRITERION_MESSAGES[command.preserve]}, so every set of attributes "
                "preserves it. Lower --delta, or remove nearly empty rows, which are neighbors of every row; "
                "see `regions`."
            )
    core = find_core(coverage, [index for index in initial_reduct if index not in auxiliary_attributes])
    weights = AttributeWeights.from_costs(costs, len(table.profile.attributes))
    fixed_attributes = {*core, *required_attributes, *auxiliary_attributes}
    ranker = ReductRanker(MinimalSignatureFinder(table), weights, fixed_attributes, command.limit, budget)
    return core, ranker.rank_reducts(initial_reduct)


def _create_full_coverage(table: EncodedTable) -> ExactPairCoverage:
    """Return the criterion that every discernible pair of rows of `table` is discerned."""
    return ExactPairCoverage(PairCounter(table), to_exact_fraction(1), normalize_gains=False)


def _find_initial_reduct(
    coverage: ExactPairCoverage, table: EncodedTable, required_attributes: list[int], costs: AttributeCosts | None
) -> list[int]:
    """Find a reduct by the greedy search of `reduce`, so that the best listed reduct is never worse than that."""
    default_options = ReduceOptions()
    initial_attributes = required_attributes
    if default_options.is_guided(table.row_count):
        select = partial(select_forward_by_cost, costs) if costs else select_forward
        initial_attributes = select(create_sampled_criterion(table, default_options), required_attributes)[0]
    if costs:
        return CostSearch(coverage, costs, required_attributes).repair_set(initial_attributes)
    return find_reduct(coverage, initial_attributes, required_attributes).reduct

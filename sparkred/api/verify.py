"""The public function `verify`."""

from typing import Any

from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.errors import InputError
from sparkred.model.costs import compute_list_cost, read_costs
from sparkred.options.base import CostsInput, NameList, PathOrUri
from sparkred.options.commands import InMemoryInput, VerifyCommand
from sparkred.options.model import ReduceOptions
from sparkred.pairs.sampling import SampledPairCounter
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.progress import Stopwatch
from sparkred.reduction.criteria import (
    create_exact_criterion,
    create_guided_criterion,
    select_forward_on_sample,
    unpack_criterion,
)
from sparkred.reduction.greedy import ReductCriterion
from sparkred.reduction.preconditions import find_degenerate_reason_after_search, find_degenerate_reason_before_search
from sparkred.reduction.search import find_required_predictors, prepare_table
from sparkred.results.verify import VerifyResult


@define_public_function(VerifyCommand)
def verify(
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
    attributes: NameList | None = None,
    scaling: str = "robust",
    delta: float | None = None,
    lambda_: float = 0.6,
    precision: float = 0.0,
    metric: str = "chebyshev",
    method: str | None = None,
    search: str = "auto",
    coverage: float = 1.0,
    seed: int = 0,
    costs: CostsInput | None = None,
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
) -> VerifyResult:
    """Check whether `attributes` is a reduct of `data`: it meets the method's criterion, and no attribute is redundant.

    The other options mean the same as in `reduce`. Under the informed method, a predictor or an unconfirmed column is
    never redundant, and never required.

    Returns:
        A `VerifyResult`, with `is_reduct`, the count of `missed_pairs`, and the `redundant` attributes.

    Raises:
        InputError: An option or the table is invalid, `attributes` is omitted, or any reduct would be meaningless.
        StorageError: A file cannot be read.

    Examples:
        >>> import sparkred
        >>> table = {"a": list("ppqq"), "copy": list("rrss"), "b": list("tutu"), "y": ["yes", "no", "no", "no"]}
        >>> result = sparkred.verify(table, label="y", attributes=["a", "b", "copy"])
        >>> result.is_reduct, result.redundant
        (False, ['a', 'copy'])
    """
    return run_command(VerifyCommand, _run_verify, locals())


def _run_verify(command: VerifyCommand) -> VerifyResult:
    options = command.extract_options(ReduceOptions)
    command.validate_label_options()
    if command.attributes is None:
        raise InputError("`verify` requires a set of attributes. Pass --attributes a,b,c.")
    with open_context(command, command.data, command.costs) as context:
        dataset, roles = context.open_input(command)
        table = prepare_table(dataset, roles, options, context.engine)
        attributes = table.resolve_attribute_indices(command.attributes, "--attributes")
        required_attributes = table.resolve_attribute_indices(roles.keep, "--keep")
        cost = None
        if (costs := read_costs(command.costs, dataset.schema.names, context.engine, dataset.read_options)) is not None:
            cost = compute_list_cost(costs, [table.profile.attribute_names[index] for index in attributes])
        stopwatch = Stopwatch()
        with stopwatch.measure_time():
            criterion = _create_criterion(table, options, required_attributes)
            if degenerate_reason := find_degenerate_reason_before_search(criterion, table, roles.id):
                raise InputError(degenerate_reason)
            is_satisfied = criterion.is_satisfied(attributes)
            coverage, region = unpack_criterion(criterion)
            if degenerate_reason := find_degenerate_reason_after_search(criterion, table):
                raise InputError(degenerate_reason)
            redundant_attributes = [
                index
                for index in attributes
                if index not in required_attributes and criterion.is_redundant(index, attributes)
            ]
            redundant_attributes = _exclude_predictors(redundant_attributes, table, roles, options)
            missed_count = sum(coverage.scale_to_population(coverage.count_missed_pairs(attributes))) if coverage else 0
            if region:
                missed_count += region.count_missed_pairs(attributes)
        return VerifyResult(
            is_reduct=is_satisfied and not redundant_attributes,
            covers=is_satisfied,
            missed_pairs=missed_count,
            redundant=[table.profile.attribute_names[index] for index in redundant_attributes],
            is_estimate=bool(coverage and coverage.is_estimate),
            positive_rows=region.compute_region_size(attributes) if region else None,
            positive_rows_of_all=region.compute_target_size() if region else None,
            seconds=context.measure_timings(stopwatch.elapsed_seconds),
            cost=cost,
        )


def _create_criterion(table: EncodedTable, options: ReduceOptions, required_attributes: list[int]) -> ReductCriterion:
    """Return the criterion to check, which is an estimate only if `reduce` with `options` would end on a sample."""
    if not options.is_guided(table.row_count):
        return create_exact_criterion(table, options)
    sample = SampledPairCounter(table, options.coverage, options.seed)
    if options.coverage < 1:
        return select_forward_on_sample(sample, options, required_attributes)[0]
    return create_guided_criterion(sample, options)


def _exclude_predictors(
    attributes: list[int], table: EncodedTable, roles: ColumnRoles, options: ReduceOptions
) -> list[int]:
    """Return `attributes` without those that the method keeps as predictors or as unconfirmed attributes."""
    predictors = find_required_predictors(table, roles, options) if attributes else None
    if not predictors:
        return attributes
    return [index for index in attributes if index not in predictors.required_attributes]

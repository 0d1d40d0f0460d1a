"""Complete a state's stored result from its rows, for the report.

The stored result contains no values from the table, and only the steps of the last update.
"""

from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.lookup import read_ids, read_values_at, search_sorted_column
from sparkred.model import Model
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.encoder import encode_dataset
from sparkred.preprocessing.target import count_rows_by_class
from sparkred.reduction.criteria import create_exact_criterion, create_sampled_criterion, unpack_criterion
from sparkred.reduction.model import ReductModel
from sparkred.reduction.pair_states import get_row_id_column
from sparkred.results.reduce import ReduceResult, ReduceStep, WitnessInfo
from sparkred.results.rules import RulesResult
from sparkred.results.select import SelectResult

# Above this many rows, counting every pair would make a report as slow as a search, so pairs are sampled.
MAX_EXACT_CURVE_ROWS = 20_000


def _read_witnesses(model: ReductModel, dataset: Dataset, engine: Engine) -> dict[str, WitnessInfo]:
    """Return, by attribute, the ids and values in `dataset` of one witness pair from `model`."""
    row_ids_by_attribute = {witness.attribute: witness.row_ids for witness in model.pair_states.read_witnesses()}
    row_id_pairs = np.array([*row_ids_by_attribute.values()], np.int64)
    position_pairs, _ = search_sorted_column(dataset, get_row_id_column(dataset), row_id_pairs, engine)
    locations = [
        (name, position)
        for name, position_pair in zip(row_ids_by_attribute, position_pairs.tolist(), strict=True)
        for position in position_pair
    ]
    ids = read_ids(dataset, model.roles.id or "", [position for _, position in locations], engine)
    values = read_values_at(dataset, locations, engine)
    return {
        name: WitnessInfo(list(id_pair), list(value_pair))
        for name, id_pair, value_pair in zip(
            row_ids_by_attribute, batched(ids, 2, strict=True), batched(values, 2, strict=True), strict=False
        )
    }


def _get_initial_attributes(model: ReductModel) -> list[str]:
    """Return the attributes that the search of `model` starts with: `keep`, predictors and unconfirmed ones."""
    return list(dict.fromkeys([*model.roles.keep, *model.result.predictors, *model.result.unconfirmed]))


def _compute_reduct_steps(model: ReductModel, dataset: Dataset, engine: Engine) -> list[ReduceStep]:
    """Measure the coverage of `dataset` after each attribute of the reduct of `model`, except the initial ones.

    Neighborhood methods always count exactly, in one pass per attribute.
    """
    dataset = dataset.cache_columns(engine)
    empty_dataset = replace(dataset, partitions=[])
    profile, _ = model.compute_updated_profile(ChangeSet(dataset, empty_dataset, empty_dataset), engine)
    table = encode_dataset(dataset, profile, engine)
    is_exact = model.options.uses_neighborhoods or table.row_count <= MAX_EXACT_CURVE_ROWS
    create_criterion = create_exact_criterion if is_exact else create_sampled_criterion
    pair_criterion, region_criterion = unpack_criterion(create_criterion(table, model.options))

    initial_attributes = _get_initial_attributes(model)
    selected_indexes = [profile.attribute_names.index(name) for name in initial_attributes]
    steps = []
    for name in model.selected_attributes:
        if name in initial_attributes:
            continue
        selected_indexes.append(profile.attribute_names.index(name))
        labeled_coverage = None
        unlabeled_coverage = None
        if pair_criterion:
            missed_counts = pair_criterion.count_missed_pairs(selected_indexes).tolist()
            discernible_counts = pair_criterion.count_discernible().tolist()
            labeled_coverage, unlabeled_coverage = (
                1 - missed_count / discernible_count if discernible_count else None
                for missed_count, discernible_count in zip(missed_counts, discernible_counts, strict=True)
            )
        step = ReduceStep(
            name,
            labelled_coverage=labeled_coverage,
            unlabelled_coverage=unlabeled_coverage,
            positive_rows=region_criterion.compute_region_size(selected_indexes) if region_criterion else None,
            estimated=not is_exact,
        )
        steps.append(step)
    return steps


def _count_missing_values(column_names: list[str], partition: Partition) -> list[int]:
    return [column.null_count for column in partition.read(column_names).columns]


def _refresh_missing_counts(result: RulesResult, dataset: Dataset, engine: Engine) -> RulesResult:
    """Return `result` with the missing values of each attribute recounted in `dataset`."""
    attributes = [attribute for attribute in result.attributes if attribute.name in dataset.schema.names]
    count_missing = partial(_count_missing_values, [attribute.name for attribute in attributes])
    partition_counts = engine.map_tasks(count_missing, dataset.partitions, "Counting missing values")
    refreshed_attributes = [
        replace(attribute, missing=sum(counts[index] for counts in partition_counts))
        for index, attribute in enumerate(attributes)
    ]
    return replace(result, attributes=refreshed_attributes)


def build_detailed_result(model: Model, rows: Dataset, engine: Engine) -> ReduceResult | SelectResult | RulesResult:
    """Return the result of `model`, with the class counts, steps and witnesses measured on the state's `rows`."""
    result = model.result
    if isinstance(result, RulesResult):
        # An update of rules counts only the rows that each rule matches, so the missing counts are stale.
        return _refresh_missing_counts(result, rows, engine)
    if not result.rows or result.rows != rows.row_count:
        # A selection that could not be scored on the latest rows keeps the result of an earlier version.
        return result

    is_regression = isinstance(result, SelectResult) and result.measured
    if result.label is not None and not is_regression:
        class_counts = count_rows_by_class(rows, result.label, engine)
        result = replace(result, classes={str(name): count for name, count in class_counts.items()})
    if not (isinstance(model, ReductModel) and isinstance(result, ReduceResult)):
        return result

    accounted_attributes = {*_get_initial_attributes(model), *(step.attribute for step in result.steps)}
    has_complete_steps = accounted_attributes.issuperset(result.reduct + result.pruned)
    steps = result.steps if has_complete_steps else _compute_reduct_steps(model, rows, engine)
    return replace(result, steps=steps, witnesses=_read_witnesses(model, rows, engine))

"""Score a new table with a learned rule list. A *feature* is a column that some rule tests."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from sparkred.conformance.conformer import TableConformer
from sparkred.engine.base import Engine
from sparkred.errors import InputError, format_values
from sparkred.induction.domains import get_fitted_schema
from sparkred.induction.prediction import find_first_matches
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Dataset, DerivedPartition, Partition, zip_with_row_offsets
from sparkred.io.lookup import DatasetSlice
from sparkred.io.partition_cache import CachePartition, create_partition_cache
from sparkred.options.read import ReadOptions
from sparkred.results.formatting import format_percent
from sparkred.results.rules import RulesResult

logger = logging.getLogger(__name__)

RULE_INDEX_COLUMN = "rule_index"


@dataclass(frozen=True)
class RuleScorer:
    """Finds the deciding rule of any rows of one new table. Tasks may receive it."""

    result: RulesResult
    conformer: TableConformer

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, result: RulesResult, options: ReadOptions, is_copy: bool = False
    ) -> RuleScorer:
        """Prepare to score `dataset` with `result`. See `TableConformer.from_dataset` for the other arguments."""
        conformer = TableConformer.from_dataset(dataset, get_fitted_schema(result), options, is_copy)
        return cls(replace(result, uncovered=[], attributes=[], domains={}), conformer)  # without the large fields

    def score_partition(self, partition: Partition) -> tuple[np.ndarray, dict[str, int]]:
        """Conform the features of `partition`, and match the rules.

        Returns:
            For each row, the index in `result.all_rules` of its deciding rule; and for each categorical feature whose
            training categories are all known, the number of rows with another value.
        """
        features = self.conformer.conform_table(partition.read(self.conformer.input_names))
        rule_indices = find_first_matches(self.result, features, partition.row_count)
        return rule_indices, self.conformer.count_unseen_rows(features)


@dataclass(frozen=True)
class ScoredRows:
    """The outcome of scoring a table.

    Attributes:
        rule_indices: The index of each row's deciding rule, in the column `RULE_INDEX_COLUMN`.
        unseen_fractions: The fraction of all rows that have an unseen category, by feature. See `ApplyResult.unseen`.
    """

    rule_indices: Dataset
    unseen_fractions: dict[str, float | None]


def _score_and_cache(
    scorer: RuleScorer, cache_partition: CachePartition, partition: Partition
) -> tuple[Partition, dict[str, int]]:
    rule_indices, unseen_counts = scorer.score_partition(partition)
    return cache_partition(pa.table({RULE_INDEX_COLUMN: rule_indices.astype(np.int32)})), unseen_counts


def score_dataset(
    dataset: Dataset, result: RulesResult, options: ReadOptions, engine: Engine, is_copy: bool = False
) -> ScoredRows:
    """Find the deciding rule of `result` for each row of `dataset`, and log the features with unseen categories.

    `options` and `is_copy` are as in `TableConformer.from_dataset`.

    Raises:
        InputError: A feature is absent, or has an invalid or ambiguous value.
    """
    scorer = RuleScorer.from_dataset(dataset, result, options, is_copy)
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    task_results = engine.map_tasks(
        partial(_score_and_cache, scorer, create_partition_cache(engine)), partitions, "Matching rules"
    )
    unseen_counts = sum((Counter(counts) for _, counts in task_results), Counter[str]())
    unseen_fractions = {
        name: unseen_counts[name] / max(dataset.row_count, 1) if column.fitted.has_all_categories else None
        for name, column in scorer.conformer.columns.items()
        if column.fitted.categories is not None
    }
    for name, row_count in unseen_counts.items():
        logger.warning(
            "In column %r, %s of %s rows (%s) have a category that the training table did not have.",
            name,
            f"{row_count:,}",
            f"{dataset.row_count:,}",
            format_percent(unseen_fractions[name]),
        )
    index_schema = pa.schema({RULE_INDEX_COLUMN: pa.int32()})
    rule_indices = Dataset(dataset.name, index_schema, [partition for partition, _ in task_results])
    return ScoredRows(rule_indices, unseen_fractions)


def reject_outcome_name_conflicts(input_names: Sequence[str], outcome_names: Sequence[str]) -> None:
    """Raise InputError if one of `outcome_names` is already one of `input_names`."""
    normalized_outcome_names = {normalize_name(name) for name in outcome_names}
    conflicting_names = [name for name in input_names if normalize_name(name) in normalized_outcome_names]
    if conflicting_names:
        raise InputError(
            f"The table already has {format_values(conflicting_names)}. Pass --prefix TEXT to rename the new columns."
        )


@dataclass(frozen=True)
class _PredictionPartition(DerivedPartition):
    """An input partition, followed by the outcome columns of the rule that decides each row."""

    rule_indices: DatasetSlice
    outcomes: pa.Table  # one row for each rule

    def read(self, columns: Sequence[str]) -> pa.Table:
        outcomes = self.outcomes.take(self.rule_indices.read([RULE_INDEX_COLUMN])[0])
        inputs = self.parent.read([name for name in columns if name not in outcomes.column_names])
        combined = pa.table([*inputs.columns, *outcomes.columns], [*inputs.column_names, *outcomes.column_names])
        return combined.select(columns)


def append_outcome_columns(dataset: Dataset, rule_indices: Dataset, outcomes: pa.Table) -> Dataset:
    """Return `dataset` followed by the rows of `outcomes` that `ScoredRows.rule_indices` selects."""
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    prediction_partitions = []
    for partition, row_offset in zip_with_row_offsets(partitions):
        index_slice = DatasetSlice.from_dataset(rule_indices, row_offset, row_offset + partition.row_count)
        prediction_partitions.append(_PredictionPartition(partition, index_slice, outcomes))
    return replace(dataset, schema=pa.schema([*dataset.schema, *outcomes.schema]), partitions=prediction_partitions)

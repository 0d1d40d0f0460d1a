"""Search the histogram bins of a sample for the conditions of one rule."""

import numpy as np

from sparkred.induction import hyperparameters
from sparkred.induction.binning import bin_column
from sparkred.induction.conditions import EncodedCondition
from sparkred.induction.kernels import (
    MAX_BINS,
    RESERVED_BIN_COUNT,
    BinnedSample,
    RuleBuffer,
    RuleObjective,
    RuleSearchBuffers,
    collect_matching_rows,
    optimize_rule,
)
from sparkred.induction.rule_list import BinnedConditions, CandidateRule
from sparkred.induction.thresholds import decode_bin_mask
from sparkred.induction.training_sample import TrainingSample
from sparkred.options.model import RuleConstraints


def allocate_rule_buffer(capacity: int) -> RuleBuffer:
    """Return storage for `capacity` conditions."""
    return RuleBuffer(
        attributes=np.zeros(capacity, np.int64),
        bin_masks=np.zeros((capacity, MAX_BINS), np.uint8),
        costs=np.zeros(capacity),
    )


class RuleSearcher:
    """Bins `sample` once, and finds rules on it that have at most the conditions that `constraints` allow."""

    def __init__(self, sample: TrainingSample, constraints: RuleConstraints) -> None:
        self.sample = sample
        self.constraints = constraints
        self.max_conditions = constraints.max_conditions or hyperparameters.DEFAULT_MAX_CONDITIONS
        self.all_row_indices = np.arange(len(sample.labels), dtype=np.uint32)
        self.numeric_mask = np.array([scale is not None for scale in sample.scales])
        bin_indices, self.bin_values = zip(
            *map(bin_column, sample.columns, self.numeric_mask, strict=True), strict=True
        )
        self.bin_indices = np.array(bin_indices)
        self.set_active_attributes(np.arange(len(sample.columns)))

    def set_active_attributes(self, attributes: np.ndarray) -> None:
        """Restrict the search to `attributes`. Rules that are grown afterwards refer to them by index in that array."""
        bin_counts = [len(self.bin_values[attribute]) + RESERVED_BIN_COUNT for attribute in attributes]
        histogram_offsets = np.cumsum([0, *bin_counts]).astype(np.uint32)
        bin_indices = self.bin_indices[attributes]
        self.binned_sample = BinnedSample(
            bins_by_row=np.ascontiguousarray(bin_indices.T),
            bins_by_attribute=bin_indices,
            histogram_offsets=histogram_offsets,
            numeric_mask=self.numeric_mask[attributes],
            attribute_cost=1 + float(np.log(len(self.numeric_mask))),
        )
        self.buffers = RuleSearchBuffers(
            row_indices=np.zeros(len(self.all_row_indices) + 1, np.uint32),
            gain_histograms=np.zeros((2, histogram_offsets[-1]), np.float32),
            bin_order=np.zeros(MAX_BINS, np.int64),
            sort_keys=np.zeros(MAX_BINS),
        )

    def optimize_rule(
        self, label: int, initial_conditions: BinnedConditions | None, row_gains: np.ndarray, objective: RuleObjective
    ) -> CandidateRule:
        """Search for the rule that maximizes `objective` on `row_gains`, starting from `initial_conditions` if any."""
        if initial_conditions is None:
            buffer = allocate_rule_buffer(self.max_conditions)
            size = 0
        else:
            buffer = RuleBuffer(*map(np.copy, initial_conditions.buffer))
            size = initial_conditions.size
        rows = np.flatnonzero(row_gains != 0).astype(np.uint32)
        size, score = optimize_rule(self.binned_sample, rows, row_gains, objective, buffer, size, self.buffers)
        skipped_index = size  # out of range, so that every condition applies
        match_count = collect_matching_rows(
            self.binned_sample, buffer, size, skipped_index, self.all_row_indices, self.buffers.row_indices
        )
        matched_rows = self.buffers.row_indices[:match_count].astype(np.intp)
        return CandidateRule(matched_rows, label, BinnedConditions(buffer, size), score=score)

    def satisfies_constraints(self, rule: CandidateRule) -> bool:
        """Return whether `rule` excludes some row, and has the minimum support and confidence, which are unweighted."""
        if len(rule.matched_rows) >= len(self.all_row_indices):
            return False
        frequencies = self.sample.frequencies[rule.matched_rows]
        support = frequencies[self.sample.labels[rule.matched_rows] == rule.label].sum()
        return self.constraints.is_satisfied_by(support, frequencies.sum())

    def decode_conditions(self, conditions: BinnedConditions) -> list[EncodedCondition]:
        """Convert `conditions` on bins to conditions on column values."""
        buffer, size = conditions
        return [
            decode_bin_mask(attribute, bin_mask, self.bin_values[attribute], self.numeric_mask[attribute])
            for attribute, bin_mask in zip(buffer.attributes[:size].tolist(), buffer.bin_masks, strict=False)
        ]

"""Numba kernels that grow and prune one rule of a list.

Each row has a *gain*: what the rule gains by matching it, or a negative number for a loss. Below, `gain` and `loss` are
the sums of the positive and of the negated negative gains over a set of rows. The *cost* of a condition is its
description length in nats among all conditions that could have been chosen, which measures its capacity to fit noise.
"""

from typing import NamedTuple

import numpy as np

from sparkred.engine.jit import compile_inline, compile_kernel, compile_subroutine

MAX_BINS = 256
RESERVED_BIN_COUNT = 2  # an attribute's first bin is for missing values, and its last for rare categories

# Criteria by which a rule is scored.
INFORMATION_GAIN = 0  # gain * log(precision / precision before the last condition), as in FOIL
SMOOTHED_PRECISION = 1  # gain / (gain + loss + penalty)
NET_GAIN = 2  # gain - loss - penalty
LIKELIHOOD_RATIO = 3  # the log loss saved by separating the matched rows from the others, minus the penalty

MIN_SCORE_BOUND_MARGIN = 1e-4  # a split is scored only if its upper bound exceeds the score to beat by this much
MIN_SCORE_IMPROVEMENT = 1e-9  # a condition is replaced only if the score rises by more than this


class BinnedSample(NamedTuple):
    """A sample as bin indices. An attribute's last bin contains the categories that are too rare to be tested."""

    bins_by_row: np.ndarray  # uint8 [row, attribute]
    bins_by_attribute: np.ndarray  # uint8 [attribute, row]
    histogram_offsets: np.ndarray  # uint32 [attribute + 1]: where its bins start in `gain_histograms`
    numeric_mask: np.ndarray  # bool [attribute]
    attribute_cost: float  # the description length of the choice of an attribute, in nats


class RuleBuffer(NamedTuple):
    """Preallocated storage for the conditions of a rule. A numeric condition bounds one side only."""

    attributes: np.ndarray  # int64 [condition]
    bin_masks: np.ndarray  # uint8 [condition, bin]: 1 for each bin that satisfies the condition
    costs: np.ndarray  # float64 [condition]


class RuleSearchBuffers(NamedTuple):
    """Scratch arrays of the kernels."""

    row_indices: np.ndarray  # uint32 [row + 1]: the rows that match the current conditions
    gain_histograms: np.ndarray  # float32 [2, slot]: gain, then loss. A slot is a bin plus its attribute's offset
    bin_order: np.ndarray  # int64 [MAX_BINS]: the slots of one attribute, in the order in which they are scanned
    sort_keys: np.ndarray  # float64 [MAX_BINS]


class RuleObjective(NamedTuple):
    """How a rule is scored. Its penalty is `rule_penalty` plus `penalty_per_nat` times the cost of its conditions."""

    criterion: int
    rule_penalty: float
    penalty_per_nat: float
    min_support: float = 0.0
    min_confidence: float = 0.0
    total_gain: float = 0.0  # of all rows, for `LIKELIHOOD_RATIO`
    total_loss: float = 0.0


@compile_subroutine
def _compute_log_loss(gain: float, loss: float) -> float:
    """Return the log loss of predicting the precision `gain / (gain + loss)` for rows with these two weights."""
    if gain <= 0 or loss <= 0:
        return 0.0
    return float(gain * np.log1p(loss / gain) + loss * np.log1p(gain / loss))


@compile_inline
def _compute_rule_score(
    objective: RuleObjective, criterion: int, gain: float, loss: float, cost: float, base_precision: float
) -> float:
    """Score a rule by `criterion`, or return -inf if it violates a constraint of `objective`.

    `base_precision` is the precision before the last condition, which only `INFORMATION_GAIN` uses.
    """
    if gain < objective.min_support:
        return -np.inf
    if criterion == INFORMATION_GAIN:  # a rule that is still growing need not meet `min_confidence`
        return float(gain * np.log(gain / (gain + loss) / base_precision))
    if gain < objective.min_confidence * (gain + loss):
        return -np.inf
    penalty = objective.rule_penalty + objective.penalty_per_nat * cost
    if criterion == LIKELIHOOD_RATIO:
        split_log_loss = _compute_log_loss(gain, loss) + _compute_log_loss(
            objective.total_gain - gain, objective.total_loss - loss
        )
        return _compute_log_loss(objective.total_gain, objective.total_loss) - split_log_loss - penalty
    return gain - loss - penalty if criterion == NET_GAIN else gain / (gain + loss + penalty)


@compile_subroutine
def _filter_rows(sample: BinnedSample, rule: RuleBuffer, condition_index: int, rows: np.ndarray, row_count: int) -> int:
    """Compact `rows[:row_count]` in place to those that satisfy one condition of `rule`, and return their number."""
    column = sample.bins_by_attribute[rule.attributes[condition_index]]
    bin_mask = rule.bin_masks[condition_index]
    kept_count = 0
    for index in range(row_count):
        row = rows[index]
        rows[kept_count] = row
        kept_count += bin_mask[column[row]]
    return kept_count


@compile_kernel
def collect_matching_rows(
    sample: BinnedSample, rule: RuleBuffer, size: int, skipped_index: int, rows: np.ndarray, output_rows: np.ndarray
) -> int:
    """Write the `rows` that satisfy the first `size` conditions of `rule` to `output_rows`, and return their number.

    The condition at `skipped_index` is ignored. Both arrays are uint32 [row].
    """
    row_count = len(rows)
    for index in range(row_count):
        output_rows[index] = rows[index]
    for condition_index in range(size):
        if condition_index != skipped_index:
            row_count = _filter_rows(sample, rule, condition_index, output_rows, row_count)
    return row_count


@compile_subroutine
def _sum_gains_and_losses(rows: np.ndarray, row_count: int, row_gains: np.ndarray) -> tuple[float, float]:
    """Return the sums of the positive and of the negated negative `row_gains` [row] over `rows[:row_count]`."""
    gain = 0.0
    loss = 0.0
    for index in range(row_count):
        gain += max(row_gains[rows[index]], 0.0)
        loss += max(-row_gains[rows[index]], 0.0)
    return gain, loss


@compile_inline
def _build_gain_histograms(
    sample: BinnedSample, buffers: RuleSearchBuffers, row_count: int, row_gains: np.ndarray
) -> None:
    """Sum `row_gains` [row] by attribute and bin into `buffers`, over the first `row_count` of its rows."""
    histograms = buffers.gain_histograms
    offsets = sample.histogram_offsets
    for slot in range(histograms.shape[1]):
        histograms[0, slot] = 0
        histograms[1, slot] = 0
    for index in range(row_count):
        row = buffers.row_indices[index]
        histogram = histograms[int(row_gains[row] < 0)]
        row_bins = sample.bins_by_row[row]
        magnitude = abs(row_gains[row])
        for attribute in range(len(row_bins)):
            histogram[offsets[attribute] + row_bins[attribute]] += magnitude


@compile_subroutine
def _sort_nonempty_bins(
    buffers: RuleSearchBuffers, start_slot: int, stop_slot: int, is_numeric: bool, base_precision: float
) -> int:
    """Write one attribute's nonempty slots, except the reserved ones, to `buffers.bin_order`; return their number.

    Numeric bins stay in order. Categories are insertion-sorted by descending precision, smoothed toward
    `base_precision`.
    """
    histograms = buffers.gain_histograms
    bin_order = buffers.bin_order
    sort_keys = buffers.sort_keys
    bin_count = 0
    for slot in range(start_slot + 1, stop_slot - 1):
        if histograms[0, slot] + histograms[1, slot] > 0:
            position = bin_count
            if not is_numeric:
                precision = (histograms[0, slot] + base_precision) / (histograms[0, slot] + histograms[1, slot] + 1)
                while position and sort_keys[position - 1] < precision:
                    sort_keys[position] = sort_keys[position - 1]
                    bin_order[position] = bin_order[position - 1]
                    position -= 1
                sort_keys[position] = precision
            bin_order[position] = slot
            bin_count += 1
    return bin_count


@compile_subroutine
def _choose_best_condition(
    sample: BinnedSample,
    buffers: RuleSearchBuffers,
    row_count: int,
    row_gains: np.ndarray,
    objective: RuleObjective,
    criterion: int,
    base_cost: float,
    best_score: float,
    rule: RuleBuffer,
    condition_index: int,
) -> float:
    """Find the best condition on `buffers.row_indices[:row_count]`, and store it if it scores above `best_score`.

    The candidates for an attribute are "is missing", each prefix of its sorted bins, and for a numeric attribute each
    suffix. `base_cost` is the cost of the rule's other conditions. The condition is written to `rule` at
    `condition_index`. Return its score, or `best_score` if no condition exceeds that.
    """
    histograms = buffers.gain_histograms
    bin_order = buffers.bin_order
    _build_gain_histograms(sample, buffers, row_count, row_gains)
    total_gain, total_loss = _sum_gains_and_losses(buffers.row_indices, row_count, row_gains)
    base_precision = total_gain / (total_gain + total_loss)
    for attribute in range(len(sample.numeric_mask)):
        start_slot = np.int64(sample.histogram_offsets[attribute])
        stop_slot = np.int64(sample.histogram_offsets[attribute + 1])
        is_numeric = sample.numeric_mask[attribute]
        bin_count = _sort_nonempty_bins(buffers, start_slot, stop_slot, is_numeric, base_precision)
        # The best condition matches bin_order[best_start:best_stop]. The empty range 0:0 means "is missing", and a
        # start of -1 means that no condition on this attribute exceeds `best_score`.
        best_start = -1
        best_stop = 0
        best_cost = sample.attribute_cost

        gain = float(histograms[0, start_slot])
        loss = float(histograms[1, start_slot])
        if gain * total_loss > loss * total_gain:  # the missing values have a higher precision than all rows
            cost = sample.attribute_cost
            score = _compute_rule_score(objective, criterion, gain, loss, base_cost + cost, base_precision)
            if score > best_score:
                best_score = score
                best_start = 0

        for is_descending in range(1 + is_numeric):
            gain = 0.0
            loss = 0.0
            cost = sample.attribute_cost + is_numeric * np.log(max(bin_count, 1))
            for step in range(bin_count):
                position = bin_count - 1 - step if is_descending else step
                gain = gain + histograms[0, bin_order[position]]
                loss = loss + histograms[1, bin_order[position]]
                if not is_numeric:  # accumulates log(bin_count choose step + 1)
                    cost += np.log((bin_count - step) / (step + 1))
                # Since log(x) <= x - 1, the information gain is at most gain * (precision / base_precision - 1). That
                # bound rejects most splits, so it is tested first, and without a division.
                min_bound = (best_score if criterion == INFORMATION_GAIN else 0.0) + MIN_SCORE_BOUND_MARGIN
                if gain * gain <= (min_bound + gain) * (gain + loss) * base_precision:
                    continue
                # An optimal range ends on a bin with gain, and before a bin with loss.
                next_position = position + 1 - 2 * is_descending
                is_boundary = histograms[0, bin_order[position]] > 0 and (
                    step == bin_count - 1 or histograms[1, bin_order[next_position]] > 0
                )
                if is_boundary:
                    score = _compute_rule_score(objective, criterion, gain, loss, base_cost + cost, base_precision)
                    if score > best_score:
                        best_score = score
                        best_cost = cost
                        best_start = position if is_descending else 0
                        best_stop = bin_count if is_descending else position + 1

        if best_start >= 0:
            rule.attributes[condition_index] = attribute
            rule.costs[condition_index] = best_cost
            bin_mask = rule.bin_masks[condition_index]
            # A numeric bound is placed in the middle of the empty bins between two nonempty ones.
            low_slot = (bin_order[best_start - 1] + bin_order[best_start] + 1) // 2 if best_start else start_slot + 1
            has_upper_bound = 0 < best_stop < bin_count
            high_slot = (bin_order[best_stop - 1] + bin_order[best_stop] + 1) // 2 if has_upper_bound else stop_slot
            for bin_index in range(MAX_BINS):
                if best_stop:
                    bin_mask[bin_index] = is_numeric and low_slot <= start_slot + bin_index < high_slot
                else:
                    bin_mask[bin_index] = bin_index == 0
            for position in range(best_start, best_stop):
                bin_mask[bin_order[position] - start_slot] = 1
    return best_score


@compile_subroutine
def _sum_condition_costs(rule: RuleBuffer, size: int) -> float:
    """Return the total cost of the first `size` conditions of `rule`."""
    total_cost = 0.0
    for condition_index in range(size):
        total_cost += rule.costs[condition_index]
    return total_cost


@compile_kernel
def optimize_rule(
    sample: BinnedSample,
    rows: np.ndarray,
    row_gains: np.ndarray,
    objective: RuleObjective,
    rule: RuleBuffer,
    size: int,
    buffers: RuleSearchBuffers,
) -> tuple[int, float]:
    """Improve `rule`, which has `size` conditions, in place, and return its new size and its score under `objective`.

    `rows` (uint32) lists the rows whose `row_gains` (float32 [row]) are not 0.
    """
    criterion = objective.criterion
    row_count = collect_matching_rows(sample, rule, size, size, rows, buffers.row_indices)
    gain, loss = _sum_gains_and_losses(buffers.row_indices, row_count, row_gains)
    best_score = _compute_rule_score(objective, criterion, gain, loss, _sum_condition_costs(rule, size), 1.0)

    # Add conditions while they have information gain, and keep the prefix with the best score. A likelihood ratio must
    # rise with each condition instead, or an attribute with many categories would always be chosen first.
    grown_size = size
    is_greedy = criterion == LIKELIHOOD_RATIO
    growth_criterion = criterion if is_greedy else INFORMATION_GAIN
    while gain > 0 and loss > 0 and grown_size < len(rule.costs):
        base_cost = _sum_condition_costs(rule, grown_size)
        min_score = best_score if is_greedy else 0.0
        growth_score = _choose_best_condition(
            sample, buffers, row_count, row_gains, objective, growth_criterion, base_cost, min_score, rule, grown_size
        )
        if growth_score == min_score:
            break
        row_count = _filter_rows(sample, rule, grown_size, buffers.row_indices, row_count)
        grown_size += 1
        gain, loss = _sum_gains_and_losses(buffers.row_indices, row_count, row_gains)
        score = _compute_rule_score(objective, criterion, gain, loss, _sum_condition_costs(rule, grown_size), 1.0)
        if score > best_score:
            best_score = score
            size = grown_size

    # From last to first, replace each condition with a better one, or remove it if the score does not fall.
    for condition_index in range(size - 1, -1, -1):
        row_count = collect_matching_rows(sample, rule, size, condition_index, rows, buffers.row_indices)
        gain, loss = _sum_gains_and_losses(buffers.row_indices, row_count, row_gains)
        base_cost = _sum_condition_costs(rule, size) - rule.costs[condition_index]
        removal_score = _compute_rule_score(objective, criterion, gain, loss, base_cost, 1.0)
        min_score = max(removal_score, best_score) + MIN_SCORE_IMPROVEMENT
        replacement_score = _choose_best_condition(
            sample, buffers, row_count, row_gains, objective, criterion, base_cost, min_score, rule, condition_index
        )
        if replacement_score > min_score:
            best_score = replacement_score
        elif removal_score >= best_score:
            best_score = removal_score
            size -= 1
            for index in range(condition_index, size):
                rule.attributes[index] = rule.attributes[index + 1]
                rule.costs[index] = rule.costs[index + 1]
                for bin_index in range(MAX_BINS):
                    rule.bin_masks[index, bin_index] = rule.bin_masks[index + 1, bin_index]
    return size, best_score

"""Decide which attributes a budget still covers, and how their costs discount their gains."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparkred.errors import InputError
from sparkred.model.costs import AttributeCosts
from sparkred.options.model import BudgetOptions
from sparkred.results.formatting import format_cost
from sparkred.selection.neighbor_model import FeatureWeights
from sparkred.selection.power import has_statistical_power
from sparkred.selection.scorer import CRITICAL_Z_SCORE, AttributeScorer, CandidateScores

MAX_BEST_ATTRIBUTES = 24
MIN_RELATIVE_GAIN_IN_BUDGET = 0.0005  # of the explained fraction


@dataclass(frozen=True)
class Budget:
    """A limit on the total cost of a selection, and how a forward selection spends it.

    Attributes:
        costs: The cost of each attribute.
        limit: The maximum total cost.
        cost_sensitivity: At 0, candidates are ranked by gain. As it grows, the ranking approaches gain per cost.
        prepaid_attributes: Attributes whose groups count as paid, even if they are not selected.
    """

    costs: AttributeCosts
    limit: float
    cost_sensitivity: float = 0.0
    prepaid_attributes: Collection[int] = ()

    def covers_attributes(self, attributes: Collection[int]) -> bool:
        """Return whether `attributes` together cost at most `limit`."""
        return self.costs.compute_total_cost([*self.prepaid_attributes, *attributes]) <= self.limit

    def build_affordable_mask(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return a mask of the attributes that can each be added to `selected_attributes` within `limit`."""
        groups, group_indices = np.unique(self.costs.group_indices, return_inverse=True)
        return np.array([self.covers_attributes([*selected_attributes, group]) for group in groups])[group_indices]

    def score_candidates(self, scorer: AttributeScorer, feature_weights: FeatureWeights) -> CandidateScores:
        """Score the additions to `feature_weights`, with ranking scores that are discounted by cost.

        The budget limits the list, so the significance test only has to reject noise. It is waived for an attribute
        that is significant alone, and not corrected for multiple tests if the attribute is free or the labels are few.
        """
        marginal_costs = self.costs.compute_marginal_costs([*self.prepaid_attributes, *feature_weights])
        discounts = 1 + self.cost_sensitivity * marginal_costs / (self.limit or 1)
        additive_gains = scorer.additive_model.score_attributes(list(feature_weights)).gains
        # On a wide table, unaffordable attributes could fill the shortlist of the neighbor model.
        shortlist = list_best_attributes(additive_gains / discounts, self.build_affordable_mask(feature_weights))
        scores = scorer.score_candidates(feature_weights, shortlist)
        is_uncorrected = (marginal_costs == 0) | (not has_statistical_power(scorer))
        is_signal = scorer.marginally_significant_mask | (is_uncorrected & (scores.z_scores > CRITICAL_Z_SCORE))
        return replace(
            scores,
            ranking_scores=np.minimum(scores.ranking_scores, scores.ranking_scores / discounts),
            significant_mask=scores.significant_mask | is_signal,
            min_relative_gain=MIN_RELATIVE_GAIN_IN_BUDGET,
        )


def list_best_attributes(gains: np.ndarray, mask: np.ndarray) -> list[int]:
    """Return up to `MAX_BEST_ATTRIBUTES` of the attributes in `mask`, by descending `gains`."""
    attributes = np.flatnonzero(mask)
    return attributes[np.argsort(-gains[attributes], kind="stable")].tolist()[:MAX_BEST_ATTRIBUTES]


def create_budget(
    options: BudgetOptions, attribute_names: Sequence[str], kept_attributes: Sequence[int]
) -> Budget | None:
    """Return the budget of `options` for `attribute_names`, or None if there is no limit.

    Raises:
        InputError: An attribute has no cost, or the budget does not cover `kept_attributes` or any attribute.
    """
    if options.costs is None:
        return None
    costs = AttributeCosts.from_mapping(options.costs, attribute_names)
    if options.budget is None:
        return None
    min_cost = compute_min_cost(costs, kept_attributes)
    if min_cost > options.budget:
        subject = "the columns of --keep cost" if kept_attributes else "the cheapest attribute costs"
        raise InputError(
            f"--budget is {format_cost(options.budget)}, but {subject} {format_cost(min_cost)}. Increase --budget."
        )
    return Budget(costs, options.budget)


def compute_min_cost(costs: AttributeCosts, kept_attributes: Sequence[int]) -> float:
    """Return the lowest cost of a nonempty selection that contains `kept_attributes`."""
    return max(costs.compute_total_cost(kept_attributes), float(min(costs.by_attribute)))

"""Select attributes by greedy forward selection, followed by a pass that swaps selected attributes for better ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from sparkred.selection.budget import Budget, list_best_attributes
from sparkred.selection.interactions import Interaction, find_new_interaction, select_known_interaction
from sparkred.selection.neighbor_model import FeatureWeights
from sparkred.selection.scorer import (
    CRITICAL_Z_SCORE,
    MIN_RELATIVE_GAIN,
    AttributeScorer,
    CandidateScores,
)

MAX_FEATURE_WEIGHT_RATIO = 2  # a feature weight is not increased once it is this multiple of the largest in the grid
COST_SENSITIVITIES = (4, 32)  # the values of `Budget.cost_sensitivity` that are tried in addition to 0


@dataclass(frozen=True)
class SelectedAttribute:
    """A selected attribute, with its scores at the step that added it."""

    attribute: int
    score: float
    adjusted_z_score: float
    interaction_partners: tuple[int, ...] = ()

    @property
    def is_significant(self) -> bool:
        """Whether the attribute's gain was significant after correction for multiple comparisons."""
        return self.adjusted_z_score > CRITICAL_Z_SCORE


class _SearchStep(NamedTuple):
    """One change to the feature weights."""

    attributes: list[int]  # those that were added, or whose weight was increased
    baseline_explained_fraction: float  # before the step


class ForwardSelection:
    """The state of a forward selection: the attributes selected so far, in order, and their feature weights."""

    def __init__(self, interactions: Sequence[FeatureWeights]) -> None:
        self.interactions = tuple(interactions)  # all known interactions, whether selected or not
        self.selected: list[SelectedAttribute] = []
        self.feature_weights: dict[int, float] = {}
        self._step_history: list[_SearchStep] = []

    def add_attribute(
        self, attribute: int, scores: CandidateScores, is_forced: bool = False, is_redundant: bool = False
    ) -> None:
        """Append `attribute`, with its values from `scores`.

        If `is_forced`, it always gets a nonzero feature weight, since it may interact with a later attribute. If
        `is_redundant` (a copy or a constant), it gets a z-score of 0.
        """
        has_no_gain = is_redundant or scores.gains[attribute] <= 0
        z_score = 0.0 if has_no_gain else scores.compute_adjusted_z_score(attribute)
        weight = float(scores.best_weights[attribute]) if is_forced else scores.get_effective_weight(attribute)
        self.selected.append(SelectedAttribute(attribute, float(scores.ranking_scores[attribute]), z_score))
        self.feature_weights[attribute] = weight
        self._step_history.append(_SearchStep([attribute], scores.explained_fraction))

    def increase_weight(self, attribute: int, scores: CandidateScores) -> None:
        """Increase the feature weight of the selected `attribute` by its best weight in `scores`."""
        self.feature_weights[attribute] += float(scores.best_weights[attribute])
        self._step_history.append(_SearchStep([attribute], scores.explained_fraction))

    def add_interaction(self, interaction: Interaction) -> None:
        """Append all members of `interaction` in one step."""
        members = list(interaction.member_weights)
        for member in members:
            partners = tuple(other for other in members if other != member)
            self.selected.append(
                SelectedAttribute(member, interaction.gain_per_member, interaction.adjusted_z_score, partners)
            )
        self.feature_weights.update(interaction.member_weights)
        self._step_history.append(_SearchStep(members, interaction.baseline_explained_fraction))

    def compute_attribute_gains(self, scorer: AttributeScorer) -> dict[int, float]:
        """Divide the explained fraction under `scorer` among the attributes, by how much their steps increased it."""
        explained_fractions = [step.baseline_explained_fraction for step in self._step_history]
        explained_fractions.append(scorer.compute_explained_fraction(self.feature_weights))
        step_gains = np.diff(np.clip(explained_fractions, 0, 1)).tolist()
        gains = dict.fromkeys(self.feature_weights, 0.0)
        for step, step_gain in zip(self._step_history, step_gains, strict=True):
            for attribute in step.attributes:
                gains[attribute] += step_gain / len(step.attributes)
        return gains

    def get_significant_or_kept_weights(self, kept_attributes: Sequence[int]) -> FeatureWeights:
        """Return the feature weights of the selected attributes that are significant or in `kept_attributes`."""
        return {
            entry.attribute: self.feature_weights[entry.attribute]
            for entry in self.selected
            if entry.is_significant or entry.attribute in kept_attributes
        }


def exclude_attribute(feature_weights: FeatureWeights, attribute: int) -> dict[int, float]:
    """Return a copy of `feature_weights` without `attribute`."""
    return {other: weight for other, weight in feature_weights.items() if other != attribute}


def _tune_weights_and_score(
    scorer: AttributeScorer,
    selection: ForwardSelection,
    candidate_mask: np.ndarray,
    required_attributes: Sequence[int],
    budget: Budget | None,
) -> CandidateScores:
    """Increase feature weights in `selection` while that beats adding a candidate, and return the final scores.

    Otherwise a candidate that is merely correlated with a selected attribute would appear to add information.
    """
    feature_weights = selection.feature_weights
    max_weight = MAX_FEATURE_WEIGHT_RATIO * scorer.neighbor_model.weight_grid[-1]
    while True:
        if budget:
            scores = budget.score_candidates(scorer, feature_weights)
        else:
            scores = scorer.score_candidates(feature_weights, required_attributes)
        eligible_mask = scores.eligible_mask & (candidate_mask | scorer.build_mask(feature_weights))
        if not eligible_mask.any():
            return scores
        best_attribute = scorer.select_best_candidate(scores, eligible_mask)
        if best_attribute not in feature_weights:
            return scores
        if feature_weights[best_attribute] >= max_weight or not scores.improves_neighbor_model[best_attribute]:
            return scores
        selection.increase_weight(best_attribute, scores)


def run_forward_selection(
    scorer: AttributeScorer,
    known_interactions: Sequence[FeatureWeights],
    kept_attributes: Sequence[int],
    allowed_mask: np.ndarray,
    top: int | None,
    budget: Budget | None = None,
) -> ForwardSelection:
    """Start with `kept_attributes`, and repeatedly add the best attribute in `allowed_mask` that `budget` covers.

    The search stops at `top` attributes or, if `top` is None, when no candidate is eligible. One step may add all
    members of one of the `known_interactions`.
    """
    selection = ForwardSelection(known_interactions)
    feature_weights = selection.feature_weights  # `selection` updates this dict in place
    max_size = top or scorer.attribute_count
    required_attributes = [] if allowed_mask.all() else np.flatnonzero(allowed_mask).tolist()

    def is_allowed(members: Collection[int]) -> bool:
        if len(feature_weights) + len(members) > max_size or not candidate_mask[list(members)].all():
            return False
        return budget is None or budget.covers_attributes([*feature_weights, *members])

    for attribute in kept_attributes:
        selection.add_attribute(attribute, scorer.score_candidates(feature_weights, [attribute]), is_forced=True)
    while len(feature_weights) < max_size:
        remaining_mask = allowed_mask & ~scorer.build_mask(feature_weights)
        if budget:
            remaining_mask &= budget.build_affordable_mask(feature_weights)
        if not remaining_mask.any():
            break
        candidate_mask = remaining_mask & scorer.build_candidate_mask(feature_weights)
        scores = _tune_weights_and_score(scorer, selection, candidate_mask, required_attributes, budget)
        # Copies and constants are considered only when no other attribute remains.
        best_attribute = scorer.select_best_candidate(
            scores, candidate_mask if candidate_mask.any() else remaining_mask
        )
        is_redundant = not candidate_mask[best_attribute]
        is_eligible = not is_redundant and scores.eligible_mask[best_attribute]
        interaction = select_known_interaction(scorer, feature_weights, known_interactions, is_allowed)
        if interaction and (not is_eligible or scores.gains[best_attribute] < interaction.gain_per_member):
            selection.add_interaction(interaction)
        elif is_eligible or top:
            selection.add_attribute(best_attribute, scores, is_redundant=is_redundant)
        else:
            break
    return selection


def _run_swap_pass(
    scorer: AttributeScorer, selection: ForwardSelection, kept_attributes: Sequence[int], budget: Budget | None
) -> list[int]:
    """Return the attributes of `selection` after replacing each with any that gains more given all the others.

    The `kept_attributes` are never replaced, and the list stays within `budget`.
    """
    feature_weights = dict(selection.feature_weights)
    for entry in selection.selected[len(kept_attributes) :]:
        other_weights = exclude_attribute(feature_weights, entry.attribute)
        scores = scorer.score_candidates(other_weights, [entry.attribute])
        allowed_mask = scorer.build_candidate_mask(other_weights) | scorer.build_mask([entry.attribute])
        if budget:
            allowed_mask &= budget.build_affordable_mask(other_weights)
        best_attribute = scorer.select_best_candidate(scores, allowed_mask)
        if scores.gains[best_attribute] > scores.gains[entry.attribute]:
            feature_weights = {**other_weights, best_attribute: scores.get_effective_weight(best_attribute)}
    return list(feature_weights)


def rank_attributes(
    scorer: AttributeScorer,
    known_interactions: Sequence[FeatureWeights],
    kept_attributes: Sequence[int],
    attributes: Sequence[int],
) -> ForwardSelection:
    """Order exactly `attributes` by forward selection, starting with the `kept_attributes` among them."""
    if not attributes:
        return ForwardSelection(known_interactions)
    allowed_mask = scorer.build_mask(attributes)
    return run_forward_selection(scorer, known_interactions, kept_attributes, allowed_mask, len(attributes))


def search_attributes(
    scorer: AttributeScorer, kept_attributes: Sequence[int], top: int | None, budget: Budget | None = None
) -> ForwardSelection:
    """Select `top` attributes, or all eligible ones if `top` is None, starting with `kept_attributes`.

    Forward selection is repeated whenever a new interaction is found. If `top` is set, a swap pass follows.
    """
    interactions: list[FeatureWeights] = []
    allowed_mask = np.ones(scorer.attribute_count, bool)
    max_interaction_size = (top or scorer.attribute_count) - len(kept_attributes)
    while True:
        selection = run_forward_selection(scorer, interactions, kept_attributes, allowed_mask, top, budget)
        feature_weights = selection.get_significant_or_kept_weights(kept_attributes)
        interaction = find_new_interaction(scorer, feature_weights, interactions, max_interaction_size)
        if interaction is None:
            break
        interactions.append(interaction.member_weights)
    if top is None:
        return selection
    revised_attributes = _run_swap_pass(scorer, selection, kept_attributes, budget)
    if set(revised_attributes) == set(selection.feature_weights):
        return selection
    return rank_attributes(scorer, interactions, kept_attributes, revised_attributes)


def search_within_budget(
    scorer: AttributeScorer, kept_attributes: Sequence[int], top: int | None, budget: Budget | None
) -> ForwardSelection:
    """Run `search_attributes` and, under a `budget`, compare its result with selections that prefer cheap attributes.

    Ranking by gain can spend the budget on one attribute, and ranking by gain per cost can leave too little for a
    strong one, so neither always wins. Of the lists that explain about as much as the best, the cheapest is used.
    """
    selection = search_attributes(scorer, kept_attributes, top, budget)
    if budget is None:
        return selection
    allowed_mask = np.ones(scorer.attribute_count, bool)
    run_search = partial(run_forward_selection, scorer, selection.interactions, kept_attributes, allowed_mask, top)
    candidates = [selection.feature_weights]
    for cost_sensitivity in COST_SENSITIVITIES:
        sensitive_budget = replace(budget, cost_sensitivity=cost_sensitivity)
        purchase = run_search(sensitive_budget).feature_weights
        # With their groups paid, the attributes compete by gain, which omits one that a later purchase made redundant.
        candidates.append(run_search(replace(sensitive_budget, prepaid_attributes=purchase)).feature_weights)
    explained_fractions = np.array([scorer.compute_explained_fraction(weights) for weights in candidates])
    is_near_best = np.isclose(explained_fractions, explained_fractions.max(), rtol=MIN_RELATIVE_GAIN)
    attributes = list(min(compress(candidates, is_near_best), key=budget.costs.compute_total_cost))
    # A flexible model often gains from further predictors of the paid groups, even where the scorer finds no gain.
    free_mask = scorer.build_candidate_mask(attributes) & (budget.costs.compute_marginal_costs(attributes) == 0)
    additive_gains = scorer.additive_model.score_attributes(attributes).gains
    attributes += list_best_attributes(additive_gains, free_mask & scorer.marginally_significant_mask)
    return rank_attributes(scorer, selection.interactions, kept_attributes, attributes[:top])


def find_priced_out_attributes(
    scorer: AttributeScorer,
    selection: ForwardSelection,
    kept_attributes: Sequence[int],
    top: int | None,
    budget: Budget,
) -> list[int]:
    """Return the attributes that `budget` keeps out of `selection`.

    They would add to it, alone or as an interaction, or are selected without a budget. The last test finds those that
    predict only together with another attribute that is left out.
    """
    feature_weights = selection.feature_weights
    priced_out_mask = scorer.score_candidates(feature_weights).eligible_mask & ~budget.build_affordable_mask(
        feature_weights
    )
    for members in selection.interactions:
        priced_out_mask[list(members)] |= not budget.covers_attributes([*feature_weights, *members])
    priced_out_mask |= scorer.build_mask(
        search_attributes(scorer, kept_attributes, top).get_significant_or_kept_weights(())
    )
    return np.flatnonzero(priced_out_mask & scorer.build_candidate_mask(feature_weights)).tolist()

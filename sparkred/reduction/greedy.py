"""The search that all methods share: add the best attribute until a criterion holds, then prune redundant ones.

Attributes are identified by their index in the profile. Throughout this package, [W] is Cheng, Qian, Wang and Hu
(2020), and [N] is Wang, Zeng, Qian and Yang (2017). See docs/concepts.md.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from sparkred.results.tradeoff import TradeoffPoint


@dataclass(frozen=True)
class GreedyStep:
    """One step of forward selection.

    Attributes:
        attribute: The attribute that the step adds.
        gain: The number of additional pairs that it discerns, if the criterion counts pairs.
        discerned_counts: For each pair type, the number of pairs that the attributes selected so far discern.
        positive_row_count: The size of the positive region after the step, if the criterion computes it.
        is_estimate: Whether the step was chosen on a sample.
    """

    attribute: int
    gain: int | None = None
    discerned_counts: Sequence[int] = ()
    positive_row_count: int | None = None
    is_estimate: bool = False


@dataclass(frozen=True)
class GreedyResult:
    """A reduct, the steps that led to it, the attributes that were then pruned, and cheap sets at other coverages."""

    reduct: list[int]
    steps: list[GreedyStep] = field(default_factory=list)
    pruned: list[int] = field(default_factory=list)
    alternatives: list[TradeoffPoint] = field(default_factory=list)


class ReductCriterion(ABC):
    """A property of the full attribute set that a reduct must preserve."""

    is_monotone = True  # every superset of a set that satisfies the criterion also satisfies it

    @abstractmethod
    def is_satisfied(self, selected: Sequence[int]) -> bool:
        """Return whether the `selected` attributes satisfy the criterion."""

    @abstractmethod
    def find_best_step(self, selected: Sequence[int]) -> GreedyStep | None:
        """Return the best attribute to add to `selected`, or None if no attribute improves it."""

    @abstractmethod
    def compute_progress(self, selected: Sequence[int]) -> np.ndarray:
        """Return, for each attribute, the fraction from 0 to 1 that it supplies of what `selected` lacks."""

    def is_redundant(self, attribute: int, selected: Sequence[int]) -> bool:
        """Return whether `selected`, which must satisfy the criterion, still satisfies it without `attribute`."""
        return self.is_satisfied(exclude_attribute(attribute, selected))


def exclude_attribute(attribute: int, selected: Sequence[int]) -> list[int]:
    """Return `selected` without `attribute`, in the same order."""
    return [other_attribute for other_attribute in selected if other_attribute != attribute]


def select_forward(criterion: ReductCriterion, initial_attributes: Sequence[int]) -> tuple[list[int], list[GreedyStep]]:
    """Add the best attribute to `initial_attributes` until `criterion` is satisfied or no attribute helps.

    This is step 1 of algorithm 1 in [W], and of the algorithm in [N].

    Returns:
        The selected attributes including the initial ones, and a step for each added attribute.
    """
    selected = list(initial_attributes)
    steps = []
    while not criterion.is_satisfied(selected):
        step = criterion.find_best_step(selected)
        if step is None:
            break
        selected.append(step.attribute)
        steps.append(step)
    return selected, steps


def prune_redundant(criterion: ReductCriterion, selected: Sequence[int], required: Collection[int]) -> list[int]:
    """Remove, in order, each of the `selected` attributes that is redundant for `criterion` and not `required`.

    This is step 2 of both algorithms. If the criterion is not monotone, a removal can make an earlier attribute
    redundant, so the pass repeats until it removes nothing ([N], definition 7).
    """
    reduct = list(selected)
    for attribute in selected:
        if attribute not in required and criterion.is_redundant(attribute, reduct):
            reduct.remove(attribute)
    if criterion.is_monotone or len(reduct) == len(selected):
        return reduct
    return prune_redundant(criterion, reduct, required)


def find_reduct(
    criterion: ReductCriterion,
    initial_attributes: Sequence[int],
    required: Collection[int],
    previous_steps: Sequence[GreedyStep] = (),
) -> GreedyResult:
    """Find a reduct for `criterion` by forward selection and pruning: WIDAR ([W], algorithm 1).

    Args:
        criterion: The property to preserve.
        initial_attributes: The attributes from which forward selection starts.
        required: The attributes that must not be pruned.
        previous_steps: The steps that selected `initial_attributes`, to be listed first in the result.
    """
    selected, steps = select_forward(criterion, initial_attributes)
    reduct = prune_redundant(criterion, selected, required)
    pruned = [attribute for attribute in selected if attribute not in reduct]
    return GreedyResult(reduct, [*previous_steps, *steps], pruned)


def is_reduct(criterion: ReductCriterion, selected: Sequence[int], required: Collection[int]) -> bool:
    """Return whether `selected` satisfies `criterion` and has no redundant attribute besides the `required` ones."""
    return criterion.is_satisfied(selected) and not any(
        criterion.is_redundant(attribute, selected) for attribute in selected if attribute not in required
    )


def update_reduct(
    reduct: Sequence[int],
    create_retained_criterion: Callable[[], ReductCriterion],
    final_criterion: ReductCriterion,
    required: Collection[int],
) -> GreedyResult:
    """Update `reduct` after a batch with WIDIAR ([W], algorithm 2), or keep it if it is still a reduct (step 0).

    Args:
        reduct: The reduct before the batch.
        create_retained_criterion: Returns the criterion on the rows that the batch retains, on which `reduct` is
            pruned first. It is not called if `reduct` is kept.
        final_criterion: The criterion on the table after the batch.
        required: The attributes that must not be pruned.
    """
    if is_reduct(final_criterion, reduct, required):
        return GreedyResult(list(reduct))
    retained_reduct = prune_redundant(create_retained_criterion(), reduct, required)
    return find_reduct(final_criterion, retained_reduct, required)

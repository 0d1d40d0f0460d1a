"""Choose the budgets that an evaluation compares, and relate the cost of each list of columns to its score."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import mean
from typing import Any

from sparkred.evaluation.sampling import EvaluationSample
from sparkred.model.costs import AttributeCosts, compute_list_cost
from sparkred.results.evaluate import EvaluateResult
from sparkred.results.scores import EvaluationMetrics
from sparkred.results.tradeoff import TradeoffPoint
from sparkred.selection.budget import compute_min_cost

MAX_LOWER_BUDGETS = 4  # each takes one more selection in every fold


def choose_lower_budgets(
    sample: EvaluationSample, selected_by_fold: Sequence[Sequence[str]], costs: Any, budget: float | None
) -> list[float]:
    """Repeatedly halve `budget`, or the cost of all attributes, and return the values that limit some fold's list.

    `selected_by_fold` only decides which values are used, so no budget carries information from held-out rows.
    """
    names = sample.rows.attribute_names
    min_cost = compute_min_cost(AttributeCosts.from_mapping(costs, names), sample.kept_indices)
    max_cost = max(compute_list_cost(costs, columns) for columns in selected_by_fold)
    lower_budget = compute_list_cost(costs, names) if budget is None else budget
    budgets: list[float] = []
    while lower_budget > min_cost and max_cost > min_cost and len(budgets) < MAX_LOWER_BUDGETS:
        lower_budget = max(lower_budget / 2, min_cost)
        if lower_budget < max_cost:
            budgets.append(lower_budget)
    return budgets


def add_tradeoff(
    result: EvaluateResult,
    cheaper_lists: Iterable[tuple[Sequence[Sequence[str]], EvaluationMetrics]],
    attribute_names: Sequence[str],
    costs: Any,
) -> EvaluateResult:
    """Return `result` with its cost fields. Each of `cheaper_lists` is the columns of every fold and their metrics."""
    points = []
    for columns_by_fold, metrics in [*cheaper_lists, (result.chosen, result.main_model_score.chosen)]:
        fold_counts = Counter(name for columns in columns_by_fold for name in columns)
        point = TradeoffPoint(
            columns=[name for name, count in fold_counts.items() if 2 * count > len(columns_by_fold)],
            cost=mean(compute_list_cost(costs, columns) for columns in columns_by_fold),
            score=metrics[result.metric],
            standard_error=metrics.errors[result.metric],
        )
        points.append(point)
    points_by_cost = {point.cost: point for point in points}  # of equally expensive lists, the last is used
    tradeoff = [points_by_cost[cost] for cost in sorted(points_by_cost)]
    return replace(
        result, tradeoff=tradeoff, cost=points[-1].cost, total_cost=compute_list_cost(costs, attribute_names)
    )

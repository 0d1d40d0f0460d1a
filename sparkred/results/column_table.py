"""The table that has one row for each input column of `reduce` or `select`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, override

from sparkred.results.base import ResultRecord
from sparkred.results.columns import (
    COMPOSITE_ID_REASON,
    GROUP_REASON,
    ID_REASON,
    LABEL_REASON,
    PASSTHROUGH_REASON,
    WEIGHT_REASON,
    DropReason,
    FitResult,
)

ROLE_REASONS = (LABEL_REASON, ID_REASON, COMPOSITE_ID_REASON, GROUP_REASON, WEIGHT_REASON, PASSTHROUGH_REASON)
UNRECORDED_REASON = "the result recorded no reason"


@dataclass(frozen=True)
class ColumnDecision(ResultRecord):
    """Whether to keep one column of the input table, and why. A field that does not apply is None.

    Attributes:
        column: The column name.
        decision: `keep` for a selected column or one with another role, such as the label, and otherwise `drop`.
        kind: `selected`, `role`, `excluded` (before the search), or the `kind` of the column's `DropReason`.
        reason: The reason for the decision, as text.
        rank: The 1-based rank. The selected columns are first, in their order, and the others follow by `score`.
        score: The column's entry in `marginal_gains`: how well it predicts the label alone.
        gain: The `gain` of the step that selected the column: what it adds to the earlier ones.
        cost: The cost of the column, or of its whole group.
        group: The name of the column's cost group.
        paid: Whether `cost` is still paid, because the column or another one of its group is kept.
        suspect: Whether the column could mislead a model.
        suspect_reason: The reason why it could.
    """

    column: str
    decision: str
    kind: str
    reason: str
    rank: int | None
    score: float | None
    gain: float | None
    cost: float | None
    group: str | None
    paid: bool | None
    suspect: bool
    suspect_reason: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class ColumnListResult(FitResult):
    """The fields and methods that `ReduceResult` and `SelectResult` add to `FitResult`.

    Attributes:
        steps: The steps of the search.
        cost: The total cost of the selected columns, with each group paid once. It is None without `costs`.
        column_costs: The cost of each column that `costs` lists. A column in a group has the cost of the whole group.
        cost_groups: The name of the group of each column that is in one.
        marginal_gains: For each attribute, the fraction of the label's squared error that it removes alone, on the
            scored rows. Only `select` and the `informed` method measure it.
    """

    steps: list[Any]
    cost: float | None = None
    column_costs: dict[str, float] = field(default_factory=dict)
    cost_groups: dict[str, str] = field(default_factory=dict)
    marginal_gains: dict[str, float] = field(default_factory=dict)

    @property
    def chosen(self) -> list[str]:
        """The selected attributes, in order."""
        raise NotImplementedError

    @property
    def columns(self) -> list[ColumnDecision]:
        """One `ColumnDecision` for each input column: the attributes by rank, and then the other columns.

        It is also the JSON key `columns`. Each access builds the list from the fields.
        """
        gains = {step.attribute: step.gain for step in self.steps}
        ranks = {name: rank for rank, name in enumerate(self._rank_attributes(), 1)}
        explanations = self._explain_columns()
        kept_names = {name for name, (kind, _) in explanations.items() if kind in ("selected", "role")}
        paid_groups = {group for name, group in self.cost_groups.items() if name in kept_names}
        decisions = []
        for name in sorted(explanations, key=lambda name: ranks.get(name, math.inf)):
            kind, reason = explanations[name]
            group = self.cost_groups.get(name)
            decision = ColumnDecision(
                column=name,
                decision="keep" if name in kept_names else "drop",
                kind=kind,
                reason=reason,
                rank=ranks.get(name),
                score=self.marginal_gains.get(name),
                gain=gains.get(name) if name in kept_names else None,
                cost=self.column_costs.get(name),
                group=group,
                paid=(name in kept_names or group in paid_groups) if name in self.column_costs else None,
                suspect=name in self.suspects,
                suspect_reason=self.suspects.get(name),
            )
            decisions.append(decision)
        return decisions

    @override
    def __iter__(self) -> Iterator[str]:
        yield from super().__iter__()
        yield "columns"

    def _rank_attributes(self) -> list[str]:
        """List the selected attributes in order, and then the others that have a marginal gain, highest first."""
        names_by_gain = sorted(self.marginal_gains, key=lambda name: -self.marginal_gains[name])
        return list(dict.fromkeys([*self.chosen, *names_by_gain]))

    def _explain_columns(self) -> dict[str, tuple[str, str]]:
        """Return the `kind` and the `reason` of each input column, by name."""
        unrecorded = DropReason("unknown", UNRECORDED_REASON)  # release 0.1.0 has no reasons
        drop_reasons = {attribute.name: unrecorded for attribute in self.attributes}
        exclusion_reasons = self.left_out if self.label is None else {self.label: LABEL_REASON} | self.left_out
        for name, reason in exclusion_reasons.items():
            drop_reasons[name] = DropReason("role" if reason in ROLE_REASONS else "excluded", reason)
        explanations = {name: (drop.kind, drop.reason) for name, drop in (drop_reasons | self.dropped).items()}
        return explanations | {name: ("selected", self.reasons.get(name, UNRECORDED_REASON)) for name in self.chosen}

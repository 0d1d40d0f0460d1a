"""The result of `reducts`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

from sparkred.options.base import IdColumns
from sparkred.results.base import CommandResult, Timings
from sparkred.results.columns import build_excluded_columns_table
from sparkred.results.formatting import (
    DisplaySection,
    DisplayTable,
    format_count,
    format_names,
)


@dataclass(frozen=True, repr=False, kw_only=True)
class ReductsResult(CommandResult):
    """The result of `reducts`: the core, and the smallest or cheapest reducts.

    `to_pandas()` has one row for each reduct.

    Attributes:
        core: The attributes that are in every reduct. The core is always exact, and does not depend on `keep`.
        reducts: The reducts, each verified on the whole table. They are ordered by cost, then by size, then by name:
            of two that tie, the one with the alphabetically first differing attribute comes first.
        costs: The cost of each reduct, or None if no costs were passed.
        complete: Whether `reducts` contains every reduct of the table.
        proven: Whether `reducts` is exactly a prefix of all reducts in that order. If so, it is the same for any row
            order, column order and engine.
        first_is_optimal: Whether it is proven that no reduct is smaller, or cheaper, than the first.
        keep: The attributes that the option `keep` added to every reduct.
        rows: The number of rows in the table.
        attributes: The names of all attributes.
        delta: The radius of the numeric attributes in scaled units, or None if there is no numeric attribute.
        label: The name of the label column, or None if the table is unlabeled.
        id: The name of the id column, a list of names for a composite id, or None.
        left_out: For each column that was excluded before the search, the reason.
        read_options: The read options that differ from their defaults.
        seconds: The elapsed time.
        preserve: The property that each reduct preserves, which is the value of the option `preserve`.
        lower_bound: A size, or a cost if costs were passed, that no reduct is below. If `first_is_optimal`, it is that
            of the first reduct. It is None in a result that an earlier release saved.
    """

    core: list[str]
    reducts: list[list[str]]
    costs: list[float] | None
    complete: bool
    proven: bool
    first_is_optimal: bool
    keep: list[str]
    rows: int
    attributes: list[str]
    delta: float | None
    label: str | None
    id: IdColumns | None
    left_out: dict[str, str]
    read_options: dict[str, Any]
    seconds: Timings
    preserve: str = "pairs"
    lower_bound: float | None = None

    @override
    def to_records(self) -> Sequence[dict[str, Any]]:
        if not self.costs:
            return [{"size": len(reduct), "reduct": reduct} for reduct in self.reducts]
        return [
            {"size": len(reduct), "cost": cost, "reduct": reduct}
            for reduct, cost in zip(self.reducts, self.costs, strict=True)
        ]

    @override
    def build_sections(self) -> list[DisplaySection]:
        return [
            f"The core has {len(self.core):,} of {format_count(len(self.attributes), 'attribute')}: "
            f"{format_names(self.core, None)}",
            f"Every reduct includes the kept attributes: {format_names(self.keep, None)}" if self.keep else "",
            self._build_reducts_table(),
            self._describe_completeness(),
            build_excluded_columns_table(self.left_out),
            self.seconds.format_summary(),
        ]

    def _build_reducts_table(self) -> DisplayTable:
        """Build the table of reducts, without the core and the kept attributes, which every row would repeat."""
        shared_attributes = {*self.core, *self.keep}
        rows = []
        for reduct_number, record in enumerate(self.to_records(), 1):
            other_attributes = [name for name in record.pop("reduct") if name not in shared_attributes]
            rows.append([reduct_number, *record.values(), format_names(other_attributes, None)])

        omitted_groups = []
        if self.core:
            omitted_groups.append("the core")
        if self.keep:
            omitted_groups.append("those kept")
        headers = ["", "size", "cost"] if self.costs else ["", "size"]
        headers.append(f"attributes besides {' and '.join(omitted_groups)}" if omitted_groups else "attributes")
        title = "Reducts" if self.preserve == "pairs" else f"Reducts for the {self.preserve.replace('-', ' ')}"
        return DisplayTable(title, headers, rows)

    def _describe_completeness(self) -> str:
        if self.complete:
            return f"The list is complete: the table has {format_count(len(self.reducts), 'reduct')}."
        comparative = "cheaper" if self.costs else "smaller"
        if self.proven:
            return f"It is proven that no unlisted reduct is {comparative}. Raise --limit to list more reducts."
        if self.first_is_optimal:
            optimality = f"It is proven that no reduct is {comparative} than the first."
        else:
            optimality = f"A {comparative} reduct may exist{self._describe_lower_bound()}."
        return (
            f"The search reached its time limit, so these are the best reducts found. {optimality} "
            "Raise --time-limit to search longer."
        )

    def _describe_lower_bound(self) -> str:
        if self.lower_bound is None:
            return ""
        if self.costs:
            return f", but none costs less than {self.lower_bound:,.15g}"
        return f", but none has fewer than {format_count(int(self.lower_bound), 'attribute')}"

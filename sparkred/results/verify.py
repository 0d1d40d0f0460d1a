"""The result of `verify`."""

from dataclasses import dataclass
from typing import override

from sparkred.results.base import CommandResult, Timings
from sparkred.results.formatting import DisplaySection, format_cost, format_count, format_names


@dataclass(frozen=True, repr=False)
class VerifyResult(CommandResult):
    """The result of `verify`: whether a set of attributes is a reduct.

    Attributes:
        is_reduct: Whether the set is a reduct.
        covers: Whether the set meets the required coverage or positive region, even if it is not minimal.
        missed_pairs: The number of pairs that all attributes discern and the set does not.
        redundant: The attributes that could each be removed individually. At coverage 1, these have no witness.
        is_estimate: Whether the answer comes from a sample.
        positive_rows: The size of the positive region under the set. None unless the method is `neighborhood` or
            `semi-p`.
        positive_rows_of_all: The size of the positive region under all attributes, for the same methods.
        seconds: The elapsed time.
        cost: The total cost of the set, or None without `costs`. It does not affect `is_reduct`.
    """

    is_reduct: bool
    covers: bool
    missed_pairs: int
    redundant: list[str]
    is_estimate: bool
    positive_rows: int | None
    positive_rows_of_all: int | None
    seconds: Timings
    cost: float | None = None

    @property
    def exit_code(self) -> int:
        """The exit code of `sparkred verify`: 0 for a reduct, and 1 otherwise."""
        return 0 if self.is_reduct else 1

    @override
    def build_sections(self) -> list[DisplaySection]:
        sections: list[DisplaySection] = ["Yes, this is a reduct." if self.is_reduct else "No, this is not a reduct."]
        if not self.covers:
            sections.append("The set is insufficient. Add attributes, or pass it to `sparkred reduce --keep`.")
        if self.missed_pairs:
            qualifier = "about " if self.is_estimate else ""
            pair_count = format_count(self.missed_pairs, "pair")
            sections.append(f"It misses {qualifier}{pair_count} that all attributes together discern.")
        if self.positive_rows is not None:
            sections.append(
                f"The positive region has {format_count(self.positive_rows, 'row')} "
                f"({self.positive_rows_of_all:,} under all attributes)."
            )
        if self.redundant:
            sections.append(f"Any one of these attributes can be removed: {format_names(self.redundant)}.")
        if self.cost is not None:
            sections.append(f"The set costs {format_cost(self.cost)}.")
        if self.is_estimate:
            sections.append("This is an estimate from a sample. Pass --search exact to count every pair.")
        return sections

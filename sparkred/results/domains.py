"""What a rule list records about the training values of a column that it tests."""

from dataclasses import dataclass

from sparkred.results.base import ResultRecord


@dataclass(frozen=True)
class ColumnDomain(ResultRecord):
    """The values that a tested column had when the rules were last learned. `predict` matches new values to them.

    Attributes:
        categories: The distinct values of a categorical column, or None for a numeric column.
        complete: Whether `categories` has all of them. If there are more than 1,000, or they are long, it has only
            those that the rules test, and their variants, such as `yes` for `Yes`.
        float32: Whether the column's numbers were float32.
    """

    categories: list[bool | int | float | str] | None = None
    complete: bool = True
    float32: bool = False

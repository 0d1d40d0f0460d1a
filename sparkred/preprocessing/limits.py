"""The documented limits on the number of columns, classes and categories."""

from sparkred.errors import InputError

MAX_COLUMNS = 20_000
MAX_SCREENED_COLUMNS = 100_000
MAX_CLASSES = 4_000
MAX_CATEGORIES = 1_000_000


def check_column_count(column_count: int, can_screen: bool) -> None:
    """Raise InputError if `column_count` exceeds the limit, which is higher for a command that `can_screen` them."""
    if column_count > (MAX_SCREENED_COLUMNS if can_screen else MAX_COLUMNS):
        raise InputError(
            f"The table has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}, or {MAX_SCREENED_COLUMNS:,} "
            "in `select` without --state. Pass fewer columns, or exclude some with --ignore."
        )


def check_class_count(label_column: str, class_count: int) -> None:
    """Raise InputError if the `class_count` of `label_column` exceeds `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise InputError(
            f"The label {label_column!r} has more than {MAX_CLASSES:,} classes, which is the limit. "
            "Merge rare classes, or set --label to another column."
        )


def check_category_count(column_name: str, category_count: int) -> None:
    """Raise InputError if the `category_count` of `column_name` exceeds `MAX_CATEGORIES`."""
    if category_count > MAX_CATEGORIES:
        raise InputError(
            f"Column {column_name!r} has more than {MAX_CATEGORIES:,} categories, which is the limit. "
            "Exclude it with --ignore."
        )

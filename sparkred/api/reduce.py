"""The public function `reduce`."""

from typing import Any, cast

from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.models import run_fit_command
from sparkred.options.base import CostsInput, NameList, PathOrUri, WeightMapping
from sparkred.options.commands import InMemoryInput, ReduceCommand
from sparkred.options.model import ReduceOptions
from sparkred.reduction.cost_model import estimate_search_cost
from sparkred.results.reduce import DryRunEstimate, ReduceResult


@define_public_function(ReduceCommand)
def reduce(
    data: PathOrUri | InMemoryInput,
    *,
    label: str | None = None,
    unlabelled: bool | None = None,
    id: str | NameList | None = None,
    group: str | None = None,
    weight: str | None = None,
    ignore: NameList = (),
    categorical: NameList = (),
    numeric: NameList | None = None,
    keep: NameList = (),
    scaling: str = "robust",
    delta: float | None = None,
    lambda_: float = 0.6,
    precision: float = 0.0,
    metric: str = "chebyshev",
    method: str | None = None,
    search: str = "auto",
    coverage: float = 1.0,
    seed: int = 0,
    costs: CostsInput | None = None,
    state: PathOrUri | None = None,
    store: NameList = (),
    drift_threshold: NameList | WeightMapping = (),
    drift_ignore: NameList = (),
    dry_run: bool = False,
    format: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    header: bool = False,
    skip_rows: int = 0,
    header_rows: int | None = None,
    sheet: str | int | None = None,
    missing: NameList | None = None,
    case: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | None = None,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> ReduceResult | DryRunEstimate:
    """Find a reduct of `data`: a subset of its columns that discerns its rows as well as all columns do.

    The search starts from the columns that predict the label, or from none with `method="widar"`. It repeatedly adds
    the column that discerns the most remaining pairs of rows, and then drops the columns that have become redundant.
    The pairs to discern are the labeled pairs with different labels, and the unlabeled pairs. docs/concepts.md has
    the definitions. Either `label` or `unlabelled=True` is required. If the labels are too few to confirm the columns
    that predict the label, the search also starts from the best-ranked ones, which the result lists as `unconfirmed`.

    Two numbers are discerned if `abs(x - y) > radius * (1 + 1e-6)` in float64. The tolerance absorbs rounding errors,
    as in 0.4 - 0.3.

    Under `robust` scaling, a sentinel value is rejected. That is an extreme value that is not clipped, occurs at least
    three times or consists of nines, and is further from the other values than twice their range. The factor is ten if
    most values equal the opposite extreme, or if the value is the largest and does not resemble a code such as 77, 888
    or 998. Among ten or fewer distinct values, only a value of all nines counts. Zero is never a sentinel, nor is a
    number that fills 90% or more of its column, and small integer codes are not checked.

    A guided search samples at most about 8 million pairs of each type, and at most 537 million divided by the number of
    attributes. The sample can prove a `coverage` that would miss about 50 or more of those pairs, and proves nothing
    about a pair type in which it finds no discernible pair. The confidence bound holds for all attribute sets at once,
    so it is valid although the reduct was selected on the same sample.

    Returns:
        A `ReduceResult`, whose `reduct` lists the columns. With `dry_run=True`, a `DryRunEstimate` of the time and
        memory, which names the option that would reduce them.

    Raises:
        InputError: An option or the table is invalid, the reduct would be meaningless, or `state` already exists.
        StorageError: A file cannot be read or written.

    Examples:
        >>> import sparkred
        >>> table = {
        ...     "id": [1, 2, 3, 4],
        ...     "color": ["red", "red", "blue", "blue"],
        ...     "shade": ["dark", "dark", "light", "light"],
        ...     "size": ["s", "l", "s", "l"],
        ...     "sold": ["yes", "no", "no", "no"],
        ... }
        >>> sparkred.reduce(table, label="sold", id="id").reduct
        ['color', 'size']
    """
    return run_command(ReduceCommand, _run_reduce, locals())


def _run_reduce(command: ReduceCommand) -> ReduceResult | DryRunEstimate:
    command.validate_label_options()
    options = command.extract_options(ReduceOptions)
    if not command.dry_run:
        return cast(ReduceResult, run_fit_command(command, options))
    with open_context(command, command.data) as context:
        dataset, profile = context.profile_input(command, options)
        return estimate_search_cost(dataset, profile, options, context.engine)

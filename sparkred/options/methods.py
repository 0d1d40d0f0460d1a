"""The table of reduction methods, from which option validation, criteria, messages and the report are derived."""

from dataclasses import dataclass

PAIR_TYPE_NAMES = ("labelled", "unlabelled")


@dataclass(frozen=True)
class MethodSpec:
    """What the reduct of one method preserves. `reduction/criteria.py` builds the criterion from it.

    Attributes:
        description: One sentence for the report.
        pair_types: The types of row pair that the reduct must discern, among `PAIR_TYPE_NAMES`.
        normalizes_gain: Score a candidate by the fraction of each pair type that it discerns, not by the pair count.
        preserves_positive_region: The reduct must keep the positive region of all attributes.
        keeps_predictors: The columns that predict the label are selected first, and never dropped.
        default_delta: The default radius. None derives it from the data.
        supported_options: Those of the method-specific options that this method accepts.
    """

    description: str
    pair_types: tuple[str, ...] = ()
    normalizes_gain: bool = False
    preserves_positive_region: bool = False
    keeps_predictors: bool = False
    default_delta: float | None = None
    supported_options: tuple[str, ...] = ("coverage", "search", "unlabelled")


REDUCT_METHODS = {
    "informed": MethodSpec(
        "An informed reduct: the columns that predict the label, plus those needed to discern the remaining rows.",
        PAIR_TYPE_NAMES,
        keeps_predictors=True,
        supported_options=("coverage", "search", "unlabelled", "seed"),
    ),
    "widar": MethodSpec("A reduct by WIDAR: columns that discern the rows, none of them redundant.", PAIR_TYPE_NAMES),
    "neighborhood": MethodSpec(
        "A neighborhood reduct: columns that preserve the positive region, none of them redundant.",
        preserves_positive_region=True,
        default_delta=0.1,
        supported_options=("precision", "metric"),
    ),
    "semi-d": MethodSpec(
        "A reduct by semi-d: columns that discern the rows, none of them redundant.",
        PAIR_TYPE_NAMES,
        normalizes_gain=True,
    ),
    "semi-p": MethodSpec(
        "A reduct by semi-p: columns that preserve the positive region and discern the unlabeled rows.",
        ("unlabelled",),
        preserves_positive_region=True,
        supported_options=("unlabelled",),
    ),
}
DEFAULT_METHOD = next(iter(REDUCT_METHODS))
DEFAULT_METHOD_WITH_COSTS = "widar"  # The informed method would keep the predictors whatever they cost.
SELECT_METHOD = "select"  # `evaluate` and the adapters accept this as one more method


def get_default_method(has_costs: bool) -> str:
    """Return the method of a search for a reduct whose caller names none."""
    return DEFAULT_METHOD_WITH_COSTS if has_costs else DEFAULT_METHOD

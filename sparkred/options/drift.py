"""Options that tune drift detection by column, which a state stores."""

from dataclasses import dataclass
from typing import override

from sparkred.errors import InputError
from sparkred.options.base import NameList, OptionGroup, WeightMapping, declare_option

type DriftThresholds = dict[str, float | str]  # a number or THRESHOLD_OFF, keyed by COLUMN or COLUMN:KIND

THRESHOLD_OFF = "off"
THRESHOLD_DEFAULT = "default"


@dataclass(frozen=True, kw_only=True)
class DriftOptions(OptionGroup):
    """The drift thresholds to store with a state, in addition to those that it has."""

    drift_threshold: NameList | WeightMapping = declare_option(
        (),
        "The score, from 0 to 1, at which a column drifts, as in income=0.3. The column is a name or a glob, and a "
        "suffix limits the entry to one kind of drift, as in income:missing=0.3. The state stores the entries, and "
        "the value `default` removes one.",
        "COL=SCORE",
    )
    drift_ignore: NameList = declare_option(
        (),
        "The columns in which drift is not reported, written as in --drift-threshold but without a value. The state "
        "stores each as the threshold `off`.",
        "COLS",
    )

    @override
    def validate_values(self) -> None:
        self.parse_drift_thresholds()

    def parse_drift_thresholds(self) -> DriftThresholds:
        """Return the entries of both options. A value may also be `THRESHOLD_DEFAULT`."""
        entries = [*self.drift_threshold, *(f"{target}={THRESHOLD_OFF}" for target in self.drift_ignore)]
        return dict(map(_parse_entry, entries))


def _parse_entry(entry: str) -> tuple[str, float | str]:
    """Split `entry` into its target and its threshold. A threshold without a target applies to all columns."""
    target, _, value = entry.rpartition("=")
    target = target or "*"
    if value in (THRESHOLD_OFF, THRESHOLD_DEFAULT):
        return target, value
    message = f"--drift-threshold entries must be COL=SCORE, with a number from 0 to 1, off or default, got {entry!r}."
    try:
        threshold = float(value)
    except ValueError as error:
        raise InputError(message) from error
    if not 0 <= threshold <= 1:
        raise InputError(message)
    return target, threshold

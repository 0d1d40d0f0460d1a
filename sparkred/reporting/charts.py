"""Draw the charts of the report and of `plot`. The caller applies `MATPLOTLIB_RC_PARAMS`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from sparkred.reporting.curves import CumulativeCurve
from sparkred.reporting.formatting import escape_control_characters
from sparkred.results.column_table import ColumnDecision
from sparkred.results.drift import DRIFT_MESSAGE_TEMPLATES
from sparkred.results.evaluate import EvaluateResult
from sparkred.results.formatting import format_cost
from sparkred.results.history import VersionInfo
from sparkred.results.reduce import ReduceResult
from sparkred.results.scores import METRIC_DISPLAY_NAMES, ScoreCurvePoint
from sparkred.results.tradeoff import TradeoffPoint

BLUE = "#1f66b3"
ORANGE = "#d9730d"
LIGHT_ORANGE = "#f8e6d3"
GREEN = "#1c8a64"
GRAY = "#5b6573"
LIGHT_GRAY = "#a9b2bd"
GRID_COLOR = "#e3e7ec"
# A marker and a color for each type of drift, in the order of DRIFT_MESSAGE_TEMPLATES.
DRIFT_MARKER_STYLES = (("o", BLUE), ("^", ORANGE), ("v", ORANGE), ("X", GRAY), ("s", GREEN), ("D", GRAY))

FIGURE_WIDTH_INCHES = 10.0
TOP_MARGIN_INCHES = 0.5
RIGHT_MARGIN_INCHES = 0.35
CURVE_PLOT_WIDTH_INCHES = FIGURE_WIDTH_INCHES - 2  # Approximate, because the left margin varies.
SCORE_PLOT_WIDTH_INCHES = FIGURE_WIDTH_INCHES - 1.5
TIMELINE_ROW_HEIGHT_INCHES = 0.21
INCHES_PER_CHARACTER = 0.072
Y_AXIS_PADDING_FACTOR = 1.06
MAX_LABEL_WIDTH = 26  # In ASCII characters.
MAX_LABELED_STEPS = 32
MAX_TIMELINE_ROWS = 60
MAX_VERSION_TICKS = 9
MIN_SCORE_AXIS_RANGE = 0.05  # A narrower axis would make noise look like a trend.

MATPLOTLIB_RC_PARAMS = {
    "text.parse_math": False,  # A $ in a column name must not start a formula.
    "font.size": 9,
    "text.color": GRAY,
    "axes.labelcolor": GRAY,
    "axes.edgecolor": GRID_COLOR,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": GRID_COLOR,
    "xtick.color": GRID_COLOR,
    "ytick.color": GRID_COLOR,
    "xtick.labelcolor": GRAY,
    "ytick.labelcolor": GRAY,
    "legend.frameon": False,
}


def _create_axes(plot_height: float, left_margin: float, bottom_margin: float) -> Axes:
    """Create a figure with one plot. `plot_height`, `left_margin` and `bottom_margin` are in inches.

    The margins are explicit because matplotlib cannot measure text in the browser's fonts.
    """
    figure_height = bottom_margin + plot_height + TOP_MARGIN_INCHES
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, figure_height))
    left_fraction = left_margin / FIGURE_WIDTH_INCHES
    width_fraction = 1 - (left_margin + RIGHT_MARGIN_INCHES) / FIGURE_WIDTH_INCHES
    return figure.add_axes((left_fraction, bottom_margin / figure_height, width_fraction, plot_height / figure_height))


def _estimate_text_width(text: str) -> int:
    """Return the width of `text` in ASCII characters, counting any other character as two."""
    return sum(1 if character.isascii() else 2 for character in text)


def _truncate_middle(text: str, max_width: int) -> str:
    """Shorten `text` to `max_width` with an ellipsis in the middle, because long names often differ only at the end."""
    end_length = min(len(text), max_width) // 2
    label = text
    while _estimate_text_width(label) > max_width:
        end_length -= 1
        label = f"{text[:end_length]}…{text[-end_length:]}"
    return label


def _truncate_labels(names: Sequence[str], max_width: int = MAX_LABEL_WIDTH) -> tuple[list[str], float]:
    """Return `names` shortened to `max_width` characters, and the estimated width of the longest in inches."""
    labels = [_truncate_middle(escape_control_characters(name), max_width) for name in names]
    return labels, INCHES_PER_CHARACTER * max(map(_estimate_text_width, labels), default=0)


def _apply_log_complement_scale(axes: Axes, series: dict[str, list[float]]) -> dict[str, list[float]]:
    """Scale the y axis as `-log10(1 - fraction)`, and return the y values of the fractions in `series`.

    For example, 99.9% is at y = 3. A fraction of 1 is at an integer that is at least 0.5 above all finite values.
    """
    finite_values = [
        -math.log10(1 - fraction) for fractions in series.values() for fraction in fractions if fraction < 1
    ]
    top_tick = round(max(finite_values, default=0)) + 1
    tick_labels = [f"{100 - 10 ** (2 - tick):.{max(0, tick - 2)}f}%" for tick in range(top_tick)]
    axes.set_yticks(range(top_tick + 1), [*tick_labels, "all"])
    axes.set_ylim(0, top_tick * Y_AXIS_PADDING_FACTOR)
    return {
        label: [-math.log10(1 - fraction) if fraction < 1 else top_tick for fraction in fractions]
        for label, fractions in series.items()
    }


def _apply_percent_scale(axes: Axes, series: dict[str, list[float]]) -> dict[str, list[float]]:
    """Label a linear y axis in percent, and return the y values of the fractions in `series`."""
    all_fractions = [fraction for fractions in series.values() for fraction in fractions]
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(min(0, *all_fractions) * Y_AXIS_PADDING_FACTOR, max(0.01, *all_fractions) * Y_AXIS_PADDING_FACTOR)
    return series


def _draw_cutoff_lines(axes: Axes, curve: CumulativeCurve) -> None:
    """Draw a vertical line at each cutoff of `curve`, and label it unless that would overlap the previous label."""
    steps_per_inch = len(curve.step_columns) / CURVE_PLOT_WIDTH_INCHES
    previous_label_x = -math.inf
    for cutoff in curve.cutoffs:
        x = len(cutoff.columns)
        axes.axvline(x, color=GRAY, linewidth=0.8, linestyle=(0, (2, 3)), zorder=1)
        label_width = INCHES_PER_CHARACTER * len(cutoff.threshold_label) * steps_per_inch
        if x - previous_label_x >= label_width:
            axes.text(x, 1.01, cutoff.threshold_label, transform=axes.get_xaxis_transform(), ha="center", va="bottom")
            previous_label_x = x


def _draw_curve_legend(axes: Axes, curve: CumulativeCurve) -> None:
    handles, _ = axes.get_legend_handles_labels()
    if any(curve.hollow_markers):
        label = curve.hollow_marker_label
        handles.append(Line2D([], [], color=GRAY, marker="o", markerfacecolor="white", linewidth=0, label=label))
    axes.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1.08), ncols=4, borderaxespad=0)


def draw_curve_chart(curve: CumulativeCurve) -> Axes:
    """Plot each series of `curve` against the number of columns. A short list has its column names on the x axis."""
    first_position = len(curve.initial_columns) + 1
    positions = range(first_position, first_position + len(curve.step_columns))
    labels, label_inches = _truncate_labels(curve.step_columns)
    shows_names = len(positions) <= MAX_LABELED_STEPS
    rotates_names = shows_names and label_inches * len(labels) > CURVE_PLOT_WIDTH_INCHES
    if rotates_names:
        axes = _create_axes(2.6, left_margin=max(1.15, 0.8 * label_inches), bottom_margin=0.3 + 0.6 * label_inches)
    else:
        axes = _create_axes(2.6, left_margin=1.15, bottom_margin=0.5)
    apply_scale = _apply_log_complement_scale if curve.uses_log_scale else _apply_percent_scale
    y_values_by_label = apply_scale(axes, curve.series)
    marker_size = 26 if shows_names else 9
    for (label, y_values), color in zip(y_values_by_label.items(), (BLUE, ORANGE, GREEN), strict=False):
        axes.plot(positions, y_values, color=color, linewidth=1.6, label=label)
        fill_colors = ["white" if is_hollow else color for is_hollow in curve.hollow_markers]
        axes.scatter(positions, y_values, marker_size, fill_colors, edgecolors=color, zorder=3, clip_on=False)

    if rotates_names:
        axes.set_xticks(positions, labels, rotation=35, ha="right", rotation_mode="anchor")
    elif shows_names:
        axes.set_xticks(positions, labels)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_xlabel("number of columns")
    axes.set_xlim(positions[0] - 0.5, positions[-1] + 0.5)
    axes.set_ylabel(curve.y_label)
    axes.grid(axis="y")
    _draw_cutoff_lines(axes, curve)
    _draw_curve_legend(axes, curve)
    return axes


def _find_majority_added_column(fold_selections: Sequence[Sequence[str]], previous_size: int, size: int) -> str:
    """Return the column that most of `fold_selections` add between `previous_size` and `size` columns.

    Return "" if the sizes differ by more than one, or if no column has a majority.
    """
    if size != previous_size + 1:
        return ""
    fold_counts = Counter(selection[previous_size] for selection in fold_selections if len(selection) >= size)
    return next((name for name, fold_count in fold_counts.items() if 2 * fold_count > len(fold_selections)), "")


def _format_size_labels(evaluation: EvaluateResult) -> list[str]:
    """Return a tick label for each point of `evaluation.curve`: its size, and the column that most folds add."""
    sizes = [point.columns for point in evaluation.curve]
    added_columns = [
        _find_majority_added_column(evaluation.chosen, previous_size, size)
        for previous_size, size in pairwise([0, *sizes])
    ]
    available_width = int(SCORE_PLOT_WIDTH_INCHES / len(sizes) / INCHES_PER_CHARACTER)
    names, _ = _truncate_labels(added_columns, min(MAX_LABEL_WIDTH, available_width))
    return [f"{size:,}\n{name}" for size, name in zip(sizes, names, strict=True)]


def _draw_scores(
    evaluation: EvaluateResult, points: Sequence[ScoreCurvePoint | TradeoffPoint], x_values: Sequence[float]
) -> Axes:
    """Plot the scores of `points` at `x_values`, with lines for all columns and the rival list of `evaluation`."""
    metric = evaluation.metric
    reference_lines = [
        (evaluation.main_model_score.all, GRAY, f"all {evaluation.attributes:,} columns"),
        (evaluation.main_model_score.rival, ORANGE, f"the rival list of {len(evaluation.rival or ()):,}"),
    ]
    axes = _create_axes(2.4, left_margin=0.8, bottom_margin=0.7)
    scores = [point.score or 0 for point in points]
    errors = [point.standard_error or 0 for point in points]
    axes.errorbar(x_values, scores, errors, fmt="o-", color=BLUE, capsize=3, label="selected columns")
    for metrics, color, label in reference_lines:
        if metrics:
            score = metrics[metric]
            error = metrics.errors[metric]
            axes.axhline(score, color=color, linewidth=1.2, linestyle="--", label=label, zorder=1)
            axes.axhspan(score - error, score + error, color=color, alpha=0.12, linewidth=0)
    y_min, y_max = axes.get_ylim()
    axes.set(ylim=(min(y_min, y_max - MIN_SCORE_AXIS_RANGE), y_max), ylabel=METRIC_DISPLAY_NAMES[metric])
    axes.grid(axis="y")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1.04), ncols=3, borderaxespad=0)
    return axes


def draw_score_chart(evaluation: EvaluateResult) -> Axes:
    """Plot the held-out score in `evaluation` by number of columns.

    The points are evenly spaced, so the x axis is roughly logarithmic for a long list.
    """
    positions = range(len(evaluation.curve))
    axes = _draw_scores(evaluation, evaluation.curve, positions)
    axes.set_xticks(positions, _format_size_labels(evaluation))
    axes.set(xlim=(-0.5, len(positions) - 0.5), xlabel="number of columns")
    return axes


def draw_tradeoff_chart(result: ReduceResult | EvaluateResult) -> Axes:
    """Plot the coverage or the held-out score of each point of `result.tradeoff` against its cost."""
    costs = [point.cost for point in result.tradeoff]
    if isinstance(result, EvaluateResult):
        axes = _draw_scores(result, result.tradeoff, costs)
    else:
        axes = _create_axes(2.6, left_margin=1.15, bottom_margin=0.5)
        series = {"coverage": [point.coverage or 0 for point in result.tradeoff]}
        y_values = _apply_log_complement_scale(axes, series)["coverage"]
        axes.plot(costs, y_values, "o-", color=BLUE, drawstyle="steps-post", clip_on=False)
        axes.annotate("the reduct", (costs[-1], y_values[-1]), (0, 8), textcoords="offset points", ha="center")
        axes.set_ylabel("coverage")
        axes.grid(axis="y")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda cost, _: format_cost(cost)))
    axes.set(xlim=(0, None), xlabel="cost")
    return axes


def draw_column_score_chart(columns: Sequence[ColumnDecision]) -> Axes:
    """Draw a bar for the score of each of the first `MAX_LABELED_STEPS` of `columns`, in blue if it is kept."""
    columns = columns[:MAX_LABELED_STEPS]
    labels, label_inches = _truncate_labels([entry.column for entry in columns])
    axes = _create_timeline_axes(len(columns), label_inches)
    colors = [BLUE if entry.decision == "keep" else LIGHT_GRAY for entry in columns]
    axes.barh(range(len(columns)), [entry.score or 0 for entry in columns], color=colors, tick_label=labels)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylim=(len(columns) - 0.4, -0.6), xlabel="squared error that the column removes alone (blue: selected)")
    return axes


def select_timeline_columns(versions: Sequence[VersionInfo]) -> list[str]:
    """Return the columns that any of `versions` selects, in order of first appearance.

    If there are more than `MAX_TIMELINE_ROWS`, keep those that were added and removed most often.
    """
    column_names = list(dict.fromkeys(name for version in versions for name in version.reduct))
    change_counts = Counter(name for version in versions[1:] for name in version.added + version.removed)
    displayed_names = set(sorted(column_names, key=lambda name: -change_counts[name])[:MAX_TIMELINE_ROWS])
    return [name for name in column_names if name in displayed_names]


def _create_timeline_axes(row_count: int, label_inches: float) -> Axes:
    """Create a plot with `row_count` rows, and a left margin for labels that are `label_inches` wide."""
    plot_height = TIMELINE_ROW_HEIGHT_INCHES * row_count + 0.1
    return _create_axes(plot_height, left_margin=label_inches + 0.3, bottom_margin=0.5)


def _configure_version_axes(axes: Axes, versions: Sequence[VersionInfo], row_labels: Sequence[str]) -> None:
    """Label the x axis with some of `versions`, always including the latest, and the y axis with `row_labels`."""
    tick_interval = math.ceil(len(versions) / MAX_VERSION_TICKS)
    ticks = range(len(versions) - 1, -1, -tick_interval)
    axes.set_xticks(ticks, [f"version {versions[index].version}\n{versions[index].time[:10]}" for index in ticks])
    axes.set_yticks(range(len(row_labels)), row_labels)
    axes.set(xlim=(-0.5, len(versions) - 0.5), ylim=(len(row_labels) - 0.4, -0.6))


def _iter_true_runs(flags: Sequence[bool]) -> Iterator[tuple[float, int]]:
    """Yield the left edge and the length of each run of true `flags`, where flag `i` is centered on x = `i`."""
    left_edge = -0.5
    for flag, run in groupby(flags):
        length = len(list(run))
        if flag:
            yield left_edge, length
        left_edge += length


def draw_timeline_chart(versions: Sequence[VersionInfo], column_names: Sequence[str]) -> Axes:
    """Draw a bar for each of `column_names` across the `versions` that select it, and shade rolled-back versions."""
    labels, label_inches = _truncate_labels(column_names)
    rolled_back_flags = [not version.in_effect for version in versions]
    axes = _create_timeline_axes(len(column_names), label_inches)
    for row_index, name in enumerate(column_names):
        color = BLUE if name in versions[-1].reduct else LIGHT_GRAY
        for x_range in _iter_true_runs([name in version.reduct for version in versions]):
            axes.broken_barh([x_range], (row_index - 0.3, 0.6), color=color, linewidth=0)
    for left_edge, length in _iter_true_runs(rolled_back_flags):
        axes.axvspan(left_edge, left_edge + length, color=ORANGE, alpha=0.18, linewidth=0, zorder=3)
    _configure_version_axes(axes, versions, labels)

    legend_colors = {"currently selected": BLUE, "removed": LIGHT_GRAY}
    if any(rolled_back_flags):
        legend_colors["rolled back"] = LIGHT_ORANGE
    handles = [Line2D([], [], color=color, linewidth=7, label=label) for label, color in legend_colors.items()]
    axes.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=3)
    return axes


def draw_drift_chart(versions: Sequence[VersionInfo]) -> Axes | None:
    """Plot the drift alerts of `versions` by version and column, or return None if there are none.

    Rolled-back versions are excluded. Only the `MAX_TIMELINE_ROWS` columns with the most alerts are shown.
    """
    indexed_alerts = [
        (version_index, alert)
        for version_index, version in enumerate(versions)
        if version.in_effect
        for alert in version.drifted
    ]
    if not indexed_alerts:
        return None
    alert_counts = Counter(alert.column for _, alert in indexed_alerts)
    column_names = [name for name, _ in alert_counts.most_common(MAX_TIMELINE_ROWS)]
    labels, label_inches = _truncate_labels(column_names)
    axes = _create_timeline_axes(len(column_names), label_inches)
    for drift_type, (marker, color) in zip(DRIFT_MESSAGE_TEMPLATES, DRIFT_MARKER_STYLES, strict=True):
        points = [
            (version_index, column_names.index(alert.column))
            for version_index, alert in indexed_alerts
            if alert.kind == drift_type and alert.column in column_names
        ]
        if points:
            x_values, y_values = zip(*points, strict=True)
            axes.plot(x_values, y_values, marker, color=color, alpha=0.8, label=drift_type)
    _configure_version_axes(axes, versions, labels)
    axes.grid(axis="y")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(DRIFT_MESSAGE_TEMPLATES))
    return axes

"""Draw the main chart of a result in a pyplot figure."""

from matplotlib import pyplot
from matplotlib.axes import Axes

from sparkred.errors import InputError
from sparkred.reporting import charts
from sparkred.reporting.curves import build_reduct_curve, build_selection_curve
from sparkred.results.base import CommandResult
from sparkred.results.evaluate import EvaluateResult
from sparkred.results.reduce import ReduceResult
from sparkred.results.select import SelectResult


def _draw_main_chart(result: CommandResult) -> Axes:
    if isinstance(result, ReduceResult | EvaluateResult) and result.tradeoff:
        return charts.draw_tradeoff_chart(result)
    if isinstance(result, EvaluateResult) and result.curve:
        return charts.draw_score_chart(result)
    if isinstance(result, ReduceResult | SelectResult):
        curve = build_reduct_curve(result) if isinstance(result, ReduceResult) else build_selection_curve(result)
        if curve:
            return charts.draw_curve_chart(curve)
        if result.marginal_gains:
            return charts.draw_column_score_chart([entry for entry in result.columns if entry.score is not None])
    raise InputError(
        f"This {type(result).__name__} has nothing to plot. Plot a result of `reduce`, `select` or `evaluate` whose "
        "search added a column. After an update, call `sparkred.plot(state)`."
    )


def plot_result(result: CommandResult) -> Axes:
    """Draw the main chart of `result` in the user's fonts, and make it the current pyplot figure."""
    with pyplot.style.context(charts.MATPLOTLIB_RC_PARAMS):
        axes = _draw_main_chart(result)
    # Outside the context, which would undo the settings that a notebook's backend makes when it is first used.
    pyplot.figure(axes.figure)
    return axes

"""Build the context of the report's Jinja templates, and render the page."""

import io
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib import style

import sparkred
from sparkred.errors import InputError
from sparkred.induction.statistics import compute_rule_metrics
from sparkred.options.base import format_flag
from sparkred.options.methods import SELECT_METHOD
from sparkred.options.model import ReduceOptions, RuleConstraints, SelectOptions
from sparkred.phases import track_phase
from sparkred.reporting import charts, formatting
from sparkred.reporting.curves import build_reduct_curve, build_selection_curve
from sparkred.results.classification import format_area, round_row_weight
from sparkred.results.evaluate import EvaluateResult
from sparkred.results.formatting import format_cost, format_count, format_percent
from sparkred.results.history import VersionInfo
from sparkred.results.reduce import ReduceResult
from sparkred.results.rules import RulesResult
from sparkred.results.scores import METRIC_DISPLAY_NAMES
from sparkred.results.select import SelectResult

MAX_COLUMN_ROWS = 5000  # a browser needs many seconds to load a much longer table
# An evaluation applies to a result even if it differs in these options.
OPTIONS_ALLOWED_TO_DIFFER = {"label", "method", "id", "group", "seed", "search", "sample"}
# An evaluation applies to a rule list only if it agrees in these options.
RULE_LEARNING_OPTIONS = [*RuleConstraints.get_field_names(), "class_weight", "weight"]


def _create_jinja_environment() -> jinja2.Environment:
    """Create an environment that loads templates/, escapes HTML in every value, and has the report's filters."""
    # Unlike a file path, a package resource can be read from the zip file that spark-submit ships.
    template_directory = files("sparkred.reporting") / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (template_directory / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        escape_controls=formatting.escape_control_characters,
        format_fraction=formatting.format_fraction,
        format_flags=formatting.format_cli_flags,
        format_percent=format_percent,
        format_count=format_count,
        format_cost=format_cost,
        format_area=format_area,
        format_weight=lambda weight: f"{round_row_weight(weight):,}",
        format_integer="{:,}".format,
    )
    return environment


def _render_chart[**P](draw_chart: Callable[P, Any], *args: P.args, **kwargs: P.kwargs) -> Markup | None:
    """Call `draw_chart` without the user's matplotlib settings, and return the axes as `<svg>` unless they are None.

    Labels are text elements, which matplotlib escapes, so the browser draws them with its own fonts, in any script.
    The element ids derive from the name of `draw_chart`, so they are the same in every run.
    """
    svg_params = {"svg.fonttype": "none", "svg.hashsalt": draw_chart.__name__}
    buffer = io.StringIO()
    with style.context(["default", charts.MATPLOTLIB_RC_PARAMS, svg_params]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        axes = draw_chart(*args, **kwargs)
        if axes is None:
            return None
        empty_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        axes.figure.savefig(buffer, format="svg", transparent=True, metadata=empty_metadata)
    return Markup("<svg" + buffer.getvalue().partition("<svg")[2])


def _render_tradeoff_chart(result: ReduceResult | SelectResult | EvaluateResult | None) -> Markup | None:
    if isinstance(result, ReduceResult | EvaluateResult) and result.tradeoff:
        return _render_chart(charts.draw_tradeoff_chart, result)
    return None


def _build_attribute_context(result: ReduceResult | SelectResult | RulesResult) -> dict[str, Any]:
    """Return the template variables that describe the attributes of `result`."""
    incomplete_attributes = [attribute for attribute in result.attributes if attribute.missing]
    return {
        "selected_columns": result.chosen,
        "attributes_by_name": {attribute.name: attribute for attribute in result.attributes},
        "incomplete_attributes": sorted(incomplete_attributes, key=lambda attribute: -attribute.missing),
    }


def _build_column_list_context(result: ReduceResult | SelectResult) -> dict[str, Any]:
    """Return the template variables for the reduct or selection `result`."""
    if isinstance(result, SelectResult):
        result_type = "selection"
        method = SELECT_METHOD
        curve = build_selection_curve(result)
    else:
        result_type = "reduct"
        method = result.method
        curve = build_reduct_curve(result)
    return _build_attribute_context(result) | {
        "result_type": result_type,
        "method": method,
        "steps_by_column": {step.attribute: step for step in result.steps},
        "max_column_rows": MAX_COLUMN_ROWS,
        "curve": curve,
        "curve_chart": _render_chart(charts.draw_curve_chart, curve) if curve else None,
        "coverage_cost_chart": _render_tradeoff_chart(result),
    }


def _describe_rule_mismatch(result: RulesResult, evaluation: EvaluateResult) -> str | None:
    """Return how the rules of `evaluation` were learned differently from `result` under equal options, or None."""
    if "attributes" in result.options:
        return "the evaluation learned rules from all columns."
    if evaluation.auto_balanced_folds != (len(evaluation.folds) if result.auto_balanced else 0):
        return (
            "some folds used other class weights, because they were chosen automatically. "
            "Pass the same --class-weight to both commands."
        )
    return None


def _build_rules_context(result: RulesResult, evaluation: EvaluateResult | None) -> dict[str, Any]:
    """Return the template variables for the rule list `result`, with its held-out metrics from `evaluation`.

    Raises:
        InputError: `evaluation` scored rules that were learned with other options.
    """
    mismatch = None
    held_out_metrics = None
    if evaluation:
        if result.certain:
            raise InputError("--evaluation does not score rules that were learned with --certain. Omit --evaluation.")
        differing_flags = _find_differing_flags(RULE_LEARNING_OPTIONS, result, evaluation)
        if differing_flags:
            raise InputError(
                f"--evaluation scores other rules than this result: it differs in {', '.join(differing_flags)}. "
                "Run `sparkred evaluate` with the same constraints and weights, or omit --evaluation."
            )
        mismatch = _describe_rule_mismatch(result, evaluation)
        held_out_metrics = None if mismatch else evaluation.rule_metrics
    return _build_attribute_context(result) | {
        "result_type": "rules",
        "method": "rules",
        "curve": None,
        "rule_mismatch": mismatch,
        "held_out_rule_metrics": held_out_metrics,
    }


def _build_evaluation_context(evaluation: EvaluateResult) -> dict[str, Any]:
    """Return the template variables for a report on `evaluation` alone.

    The columns are sorted by the number of folds that selected them, and then by their ranks in those folds.
    """
    ranks_by_column: dict[str, list[int]] = {}
    for fold_selection in evaluation.chosen:
        for rank, name in enumerate(fold_selection, 1):
            ranks_by_column.setdefault(name, []).append(rank)
    sorted_names = sorted(ranks_by_column, key=lambda name: (-len(ranks_by_column[name]), sum(ranks_by_column[name])))
    return {
        "result_type": "evaluation",
        "method": evaluation.method,
        "selected_columns": sorted_names,
        "ranks_by_column": ranks_by_column,
    }


def _build_history_context(versions: Sequence[VersionInfo]) -> dict[str, Any]:
    """Return the template variables for the history of a state with these `versions`."""
    timeline_columns = charts.select_timeline_columns(versions)
    all_columns = {name for version in versions for name in version.reduct}
    return {
        "versions": versions,
        "timeline_chart": _render_chart(charts.draw_timeline_chart, versions, timeline_columns)
        if timeline_columns
        else None,
        "omitted_column_count": len(all_columns) - len(timeline_columns),
        "drift_chart": _render_chart(charts.draw_drift_chart, versions),
    }


def _find_differing_flags(
    option_names: Iterable[str], result: ReduceResult | SelectResult | RulesResult, evaluation: EvaluateResult
) -> list[str]:
    """Return the flag of each of `option_names` whose value differs between `result` and `evaluation`."""
    return [format_flag(name) for name in option_names if result.options.get(name) != evaluation.options.get(name)]


def _find_evaluation_mismatches(
    result: ReduceResult | SelectResult, method: str, evaluation: EvaluateResult
) -> list[str]:
    """List how `evaluation` selected its columns differently from `result`, which used `method`."""
    if method != evaluation.method:
        return ["--method"]
    option_names = {*ReduceOptions.get_field_names(), *SelectOptions.get_field_names()} - OPTIONS_ALLOWED_TO_DIFFER
    differing_flags = _find_differing_flags(sorted(option_names), result, evaluation)
    return differing_flags or [f"excluding {name}" for name in result.chosen if name in evaluation.left_out]


def _get_default_title(result: ReduceResult | SelectResult | RulesResult | EvaluateResult) -> str:
    if result.label is None:
        return "Columns that discern the rows"
    return f"Rules for {result.label}" if isinstance(result, RulesResult) else f"Columns for {result.label}"


@track_phase("render")
def render_report(
    result: ReduceResult | SelectResult | RulesResult | EvaluateResult,
    evaluation: EvaluateResult | None,
    versions: Sequence[VersionInfo],
    title: str | None,
) -> str:
    """Render the report on `result` as an HTML document.

    Args:
        result: The result to describe.
        evaluation: Held-out scores to include. It is ignored if `result` is itself an evaluation.
        versions: The history of the state that `result` is from. It is empty for any other result.
        title: The page's title, or None to derive one from the label.

    Raises:
        InputError: `result` has rules that `evaluation` did not score.
    """
    mismatches: list[str] = []
    if isinstance(result, EvaluateResult):
        evaluation = result
        context = _build_evaluation_context(result)
    elif isinstance(result, RulesResult):
        # A result saved by 0.2.0 has no metrics.
        result = replace(result, metrics=result.metrics or compute_rule_metrics(result.all_rules))
        context = _build_rules_context(result, evaluation)
    else:
        context = _build_column_list_context(result)
        if evaluation:
            mismatches = _find_evaluation_mismatches(result, context["method"], evaluation)

    # A result saved by 0.1.0 has neither `data` nor suspects, so use those of the evaluation.
    suspects = evaluation.suspects if evaluation and not result.data else result.suspects
    template = _create_jinja_environment().get_template("page.html")
    return template.render(
        **context,
        **_build_history_context(versions),
        result=result,
        title=title or _get_default_title(result),
        method_description=formatting.METHOD_DESCRIPTIONS.get(context["method"], ""),
        selected_columns_json=json.dumps(context["selected_columns"], ensure_ascii=False),
        suspects=suspects,
        evaluation=evaluation,
        mismatches=mismatches,
        metric_name=METRIC_DISPLAY_NAMES[evaluation.metric] if evaluation else None,
        fold_counts=evaluation.fold_counts_by_column if evaluation and not mismatches else None,
        score_chart=_render_chart(charts.draw_score_chart, evaluation) if evaluation and evaluation.curve else None,
        score_cost_chart=_render_tradeoff_chart(evaluation),
        sparkred_version=sparkred.__version__,
    )

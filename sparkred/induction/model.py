"""The model that `rules` fits and a state keeps up to date."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self, override

import numpy as np

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.induction.class_weights import find_least_cost_classes, reject_unknown_classes
from sparkred.induction.domains import EXCLUSION_REASON_NOT_IN_ATTRIBUTES, attach_domains
from sparkred.induction.fit import compute_min_probability, draw_rule_sample, learn_rules
from sparkred.induction.match_counts import RuleCounts, count_matches
from sparkred.induction.prediction import to_rule_values
from sparkred.induction.statistics import apply_counted_rules
from sparkred.io.column_names import find_columns
from sparkred.io.dataset import Dataset
from sparkred.io.types import get_canonical_type
from sparkred.model import REFIT_REASON_REQUESTED, Model, ModelRevision
from sparkred.model.row_index import RowIndex
from sparkred.model.summary import RulesSummary, StoredModel, StoredRoles
from sparkred.options.model import RuleOptions
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.encoder import profile_and_encode
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.progress import Stopwatch
from sparkred.results.base import Timings, to_json_value
from sparkred.results.columns import LABEL_REASON, redact_suspects
from sparkred.results.deserialization import deserialize_result
from sparkred.results.rules import DecisionRule, RulesResult, diff_rules
from sparkred.selection.diagnostics import find_suspects
from sparkred.selection.model import ZERO_RADIUS_OPTIONS

MIN_CLASS_COUNT = 2
MIN_CLASS_GROWTH_ROWS = 5  # in addition to doubling, so that a tiny class does not trigger a refit on every batch
DEFAULT_RULE_ID = 0
FIRST_RULE_ID = 1

# Values of the result fields `refitted` and `left_out`. States store these texts, so they must not change.
REFIT_REASON_COLUMNS_CHANGED = "the columns changed"
REFIT_REASON_TOO_FEW_CLASSES = "the table had too few classes"
REFIT_REASON_INVALID_RULE = "a rule no longer held"
REFIT_REASON_UNCOVERED_ROWS = "some rows were not covered"
REFIT_REASON_CLASS_DOUBLED = "a class had doubled"


class TooFewClassesError(InputError):
    """The table has fewer than two classes, so no rule can be learned."""


def _check_class_count(label_column: str | None, class_count: int) -> None:
    if class_count < MIN_CLASS_COUNT:
        problem = "only one class" if class_count else "no labeled row"
        raise TooFewClassesError(
            f"The label {label_column!r} has {problem}, but rules require two classes. Add labeled rows of each class."
        )


def _check_weighted_class_count(weight_column: str | None, sampled_labels: np.ndarray) -> None:
    if len(np.unique(sampled_labels)) < MIN_CLASS_COUNT:
        raise TooFewClassesError(
            f"--weight names {weight_column!r}, which is positive in fewer than two classes, but rules require two. "
            "Give rows of each class a weight > 0."
        )


def _restrict_candidates(roles: ColumnRoles, requested_columns: Sequence[str]) -> ColumnRoles:
    """Return `roles` with only `requested_columns` as candidate attributes."""
    for name in requested_columns:
        if name not in roles.candidates:
            reason = roles.left_out.get(name, LABEL_REASON)
            raise InputError(f"--attributes contains {name!r}, which is not an attribute ({reason}). Remove it.")
    other_columns = [name for name in roles.candidates if name not in requested_columns]
    roles = roles.exclude_columns(dict.fromkeys(other_columns, EXCLUSION_REASON_NOT_IN_ATTRIBUTES))
    return replace(roles, named=roles.named | set(requested_columns))


def _assign_rule_ids(
    rules: Sequence[DecisionRule], previous_result: RulesResult | None
) -> tuple[list[DecisionRule], int]:
    """Give each of `rules` its id from `previous_result` or a new one, and record its initial probability.

    Returns:
        The rules, and the next unused id.
    """
    previous_rules = previous_result.rules if previous_result else []
    previous_ids = {(rule.label, frozenset(rule.conditions)): rule.id for rule in previous_rules}
    next_id = previous_result.next_id if previous_result else FIRST_RULE_ID
    numbered_rules = []
    for rule in rules:
        rule_key = (rule.label, frozenset(rule.conditions))
        rule_id = previous_ids.get(rule_key, next_id) if rule.conditions else DEFAULT_RULE_ID
        if rule_id == next_id:
            next_id += 1
        numbered_rules.append(replace(rule, id=rule_id, first_probability=rule.probability))
    return numbered_rules, next_id


def _filter_rules_by_columns(rules: Sequence[DecisionRule], column_names: Sequence[str]) -> list[DecisionRule]:
    """Return the `rules` that test no column outside `column_names`."""
    allowed_columns = set(column_names)
    return [rule for rule in rules if all(condition.attribute in allowed_columns for condition in rule.conditions)]


def _is_rule_valid(rule: DecisionRule, options: RuleOptions, class_weights: Mapping[str, float]) -> bool:
    """Return whether `rule` still has the class of least cost, satisfies `options`, and has kept its probability."""
    has_least_cost = not rule.decided or str(rule.label) in find_least_cost_classes(rule.class_totals, class_weights)
    satisfies_constraints = not rule.conditions or (
        rule.decided > 0 and options.is_satisfied_by(rule.support, rule.matched)
    )
    keeps_probability = not rule.decided or (rule.probability or 0.0) >= compute_min_probability(rule)
    return has_least_cost and satisfies_constraints and keeps_probability


@dataclass(frozen=True, kw_only=True)
class RulesModel(Model):
    """An ordered rule list with exact match counts.

    An update only adjusts the counts by the rows of the batch, unless they show that the rules must be learned again.
    """

    options: RuleOptions
    result: RulesResult

    @classmethod
    def fit(cls, dataset: Dataset, roles: ColumnRoles, options: RuleOptions, engine: Engine) -> Self:
        """Learn rules from `dataset`, on the columns in `options.attributes` if that is set."""
        if options.attributes is not None:
            requested_columns = find_columns(options.attributes, dataset.schema.names, "--attributes")
            roles = _restrict_candidates(roles, requested_columns)
        return cls._fit_rules(dataset, roles, options, engine)

    @classmethod
    def _fit_rules(
        cls,
        dataset: Dataset,
        roles: ColumnRoles,
        options: RuleOptions,
        engine: Engine,
        previous_result: RulesResult | None = None,
        reusable_rules: Sequence[DecisionRule] | None = None,
    ) -> Self:
        """Learn rules from `dataset`. A rule of `previous_result` keeps its id.

        An update passes the `reusable_rules` to start from. Only then may --class-weight name a class without rows.
        """
        if previous_result and not dataset.row_count:  # an emptied state is degenerate, but must not fail in profiling
            _check_class_count(roles.label, 0)
        table = profile_and_encode(dataset, roles, ZERO_RADIUS_OPTIONS, engine)
        profile = table.profile
        _check_class_count(roles.label, len(profile.classes))
        if reusable_rules is None:
            reject_unknown_classes(options.class_weight, list(map(str, to_rule_values(profile.classes))))
        reusable_rules = _filter_rules_by_columns(reusable_rules or (), profile.attribute_names)

        stopwatch = Stopwatch()
        with stopwatch.measure_time():
            sample = draw_rule_sample(table, roles, options, reusable_rules)
            _check_weighted_class_count(roles.weight, sample.labels)
            rules, uncovered_rows, is_auto_balanced = learn_rules(table, sample, roles.weight, options, reusable_rules)
        rules, next_id = _assign_rule_ids(rules, previous_result)

        type_names = {
            name: str(get_canonical_type(dataset.schema.field(name).type))
            for name in [*profile.attribute_names, str(roles.label)]
        }
        result = RulesResult(
            rules=[],
            default=rules[-1],
            certain=options.certain,
            accuracy=None,
            uncovered=sorted(to_json_value(table.read_row_identifiers(roles.id, uncovered_rows))),
            auto_balanced=is_auto_balanced,
            sampled_rows=len(sample.labels),
            learnt_from={},
            next_id=next_id,
            types=type_names,
            units=previous_result.units if previous_result else dataset.units,
            from_text=previous_result.from_text if previous_result else dataset.has_inferred_types,
            suspects=find_suspects(table, roles, sample=sample),
            rows=dataset.row_count,
            labelled_rows=0,
            attributes=profile.to_attribute_infos(),
            left_out=profile.exclusion_reasons,
            label=roles.label,
            id=roles.id,
            data=previous_result.data if previous_result else dataset.redacted_name,
            options=to_json_value(options.get_non_default_values()),
            seconds=Timings(stopwatch.elapsed_seconds),
        )
        result = apply_counted_rules(result, rules, dataset.row_count)
        result = replace(result, learnt_from=result.classes)
        result = attach_domains(result, dataset, profile, previous_result)
        return cls(roles=replace(roles, measured=False), options=options, result=result, profile=profile)

    @override
    def update(
        self, change: ChangeSet[Dataset], engine: Engine, search: str | None = None, row_index: RowIndex | None = None
    ) -> tuple[Model, ModelRevision]:
        roles = self.resolve_roles(change.added)
        rules, counts = self._update_match_counts(change, roles, engine)
        rules = counts.apply_to_rules(rules)
        row_count = self.result.rows + change.added.row_count - change.removed.row_count
        result = apply_counted_rules(replace(self.result, uncovered=[]), rules, row_count)
        updated_model = replace(self, roles=roles, result=result)

        valid_rules = [
            rule
            for index, rule in enumerate(result.rules)
            if _is_rule_valid(rule, self.options, result.class_weights) and not counts.contradicted[index]
        ]
        if refit_reason := self._find_refit_reason(updated_model, len(valid_rules), change):
            return updated_model._refit_rules(change.final, engine, refit_reason, valid_rules)
        return updated_model, ModelRevision()

    def _update_match_counts(
        self, change: ChangeSet[Dataset], roles: ColumnRoles, engine: Engine
    ) -> tuple[list[DecisionRule], RuleCounts]:
        """Return the rules that test only candidates of `roles`, and their match counts after `change`."""
        rules = self.result.all_rules
        label_column = str(self.roles.label)
        if not set(self.result.chosen).issubset(roles.candidates) or roles.weight != self.roles.weight:
            # Retiring a tested column or the weight column changes the totals of the retained rows too.
            rules = _filter_rules_by_columns(rules, roles.candidates)
            counts, _ = count_matches(rules, change.final, label_column, engine, roles.weight, self.options.certain)
            return rules, counts
        counts = RuleCounts.from_rules(rules)
        added_counts, _ = count_matches(rules, change.added, label_column, engine, roles.weight, self.options.certain)
        counts.add_counts(added_counts)
        removed_counts, _ = count_matches(rules, change.removed, label_column, engine, roles.weight)
        counts.add_counts(removed_counts, -1)
        return rules, counts

    def _find_refit_reason(
        self, updated_model: RulesModel, valid_rule_count: int, change: ChangeSet[Dataset]
    ) -> str | None:
        """Return why the rules of `updated_model` must be learned again after `change`, or None if they can stay."""
        previous = self.result
        current = updated_model.result
        has_type_change = any(
            str(change.added.schema.field(name).type) != previous.types[name] for name in current.chosen
        )
        roles = updated_model.roles
        if has_type_change or roles.candidates != self.roles.candidates or roles.weight != self.roles.weight:
            return REFIT_REASON_COLUMNS_CHANGED
        if self.degenerate_reason or len(current.classes) < MIN_CLASS_COUNT:
            return REFIT_REASON_TOO_FEW_CLASSES
        if valid_rule_count < len(current.rules):
            return REFIT_REASON_INVALID_RULE
        if current.certain:
            # The default rule decides the uncovered rows. Removing a conflicting row can make one of them coverable.
            uncovered_count = current.default.decided
            has_new_uncovered_rows = uncovered_count > previous.default.decided
            may_have_resolved_conflict = uncovered_count > 0 and change.removed.row_count > 0
            return REFIT_REASON_UNCOVERED_ROWS if has_new_uncovered_rows or may_have_resolved_conflict else None
        if not _is_rule_valid(current.default, self.options, current.class_weights):
            return REFIT_REASON_INVALID_RULE
        has_doubled_class = any(
            row_count >= 2 * previous.learnt_from.get(name, 0) + MIN_CLASS_GROWTH_ROWS
            for name, row_count in current.classes.items()
        )
        return REFIT_REASON_CLASS_DOUBLED if has_doubled_class else None

    @override
    def refit(self, dataset: Dataset, engine: Engine) -> tuple[Model, ModelRevision]:
        model = replace(self, roles=self.resolve_roles(dataset))
        return model._refit_rules(dataset, engine, REFIT_REASON_REQUESTED, reusable_rules=None)

    def _refit_rules(
        self, dataset: Dataset, engine: Engine, refit_reason: str, reusable_rules: Sequence[DecisionRule] | None
    ) -> tuple[Model, ModelRevision]:
        """Learn rules from `dataset` again. If it has too few classes, keep the rules and mark them as degenerate."""
        dataset = dataset.cache_columns(engine)
        try:
            model = self._fit_rules(dataset, self.roles, self.options, engine, self.result, reusable_rules)
        except TooFewClassesError as error:
            return replace(self, degenerate_reason=str(error)), ModelRevision(degenerate_reason=str(error))
        rule_changes = diff_rules(self.result, model.result)
        revision = ModelRevision(
            refit_reason=refit_reason,
            rules_changed=bool(rule_changes["came"] or rule_changes["went"]),
            search_seconds=model.result.seconds.search,
        )
        return model, revision

    @override
    def to_stored_model(self) -> StoredModel:
        # A manifest must not contain row ids, or the values that the reasons of suspects name.
        result = replace(self.result, uncovered=[], suspects=redact_suspects(self.result.suspects))
        summary = RulesSummary(
            reduct=self.selected_attributes,
            roles=StoredRoles.from_roles(self.roles),
            options=asdict(self.options),
            result=result.to_dict(),
            refusal=self.degenerate_reason,
        )
        return StoredModel(summary)

    @classmethod
    def from_summary(cls, summary: RulesSummary) -> Self:
        """Restore the model from the `summary` in a manifest."""
        return cls(
            roles=summary.roles.to_roles(),
            options=RuleOptions(**summary.options),
            result=deserialize_result(RulesResult, summary.result),
            degenerate_reason=summary.refusal,
        )

"""The model that `select` fits and a state keeps up to date."""

from dataclasses import asdict, dataclass, replace
from typing import Self, override

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset
from sparkred.model import REFIT_REASON_REQUESTED, Model, ModelRevision
from sparkred.model.costs import add_cost_fields, add_default_costs
from sparkred.model.row_index import RowIndex
from sparkred.model.summary import SelectionSummary, StoredModel, StoredRoles
from sparkred.options.columns import RadiusOptions
from sparkred.options.model import SelectOptions
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.pool import profile_and_sample
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.results.base import Timings
from sparkred.results.columns import redact_suspects
from sparkred.results.deserialization import deserialize_result
from sparkred.results.select import SelectResult
from sparkred.results.versions import AttributeChange
from sparkred.selection.fit import build_empty_select_result, fit_selection, update_selection
from sparkred.selection.predictors import DegenerateTargetError
from sparkred.selection.screening import screen_columns

# Selection uses no radius, and minmax is the cheapest scaling to compute.
ZERO_RADIUS_OPTIONS = RadiusOptions(scaling="minmax", delta=0)


@dataclass(frozen=True, kw_only=True)
class SelectionModel(Model):
    """A list of features that predict the label.

    It stores no pair states. Once enough rows have changed, an update scores the features on a new sample.
    """

    options: SelectOptions
    result: SelectResult

    @classmethod
    def fit(cls, dataset: Dataset, roles: ColumnRoles, options: SelectOptions, engine: Engine) -> Self:
        """Select features of `dataset`. If the label cannot be predicted, return an empty, degenerate model."""
        survivors = screen_columns(dataset, roles, options, engine)
        table = profile_and_sample(*survivors, ZERO_RADIUS_OPTIONS, engine, allow_regression=True)
        roles = replace(roles, measured=table.profile.is_regression_target)
        try:
            result = fit_selection(table, roles, options)
        except DegenerateTargetError as error:
            result = build_empty_select_result(table, roles, options, str(error))
            return cls(roles=roles, options=options, result=result, degenerate_reason=str(error))
        return cls(roles=roles, options=options, result=result, profile=table.profile)

    @override
    def update(
        self, change: ChangeSet[Dataset], engine: Engine, search: str | None = None, row_index: RowIndex | None = None
    ) -> tuple[Model, ModelRevision]:
        # A table that is too small to have an index is cheap to scan, so it is scored again after every batch.
        change_ratio = None if row_index is None else self.compute_change_ratio(change, engine)
        if change_ratio is None:
            return self._rerun_selection(change.final.cache_columns(engine), engine, refit_reason=None)
        result = replace(change_ratio.rescale_result(self.result), swaps=[], seconds=Timings())
        return replace(self, result=result, change_ratio=change_ratio.fraction), ModelRevision()

    @override
    def refit(self, dataset: Dataset, engine: Engine) -> tuple[Model, ModelRevision]:
        return self._rerun_selection(dataset.cache_columns(engine), engine, REFIT_REASON_REQUESTED)

    def _rerun_selection(
        self, dataset: Dataset, engine: Engine, refit_reason: str | None
    ) -> tuple[Model, ModelRevision]:
        """Select features of `dataset`, from scratch if `refit_reason` is set and otherwise from the current list."""
        roles = self.resolve_roles(dataset)
        options = replace(self.options, keep=roles.keep)
        if not refit_reason:
            options = add_default_costs(options, roles.candidates)
        if not dataset.row_count:
            return self._mark_degenerate(roles, "The table has no rows.")
        try:
            survivors = screen_columns(dataset, roles, options, engine, self.selected_attributes)
            table = profile_and_sample(*survivors, ZERO_RADIUS_OPTIONS, engine, allow_regression=True)
            if refit_reason:
                result = fit_selection(table, roles, options)
            else:
                result = update_selection(table, roles, self.selected_attributes, options)
        except DegenerateTargetError as error:
            return self._mark_degenerate(roles, str(error))
        attribute_changes = [
            AttributeChange(name, change_type, swap.reason, [])
            for swap in result.swaps
            for name, change_type in ((swap.added, "added"), (swap.removed, "removed"))
            if name is not None
        ]
        revision = ModelRevision(attribute_changes, refit_reason=refit_reason, search_seconds=result.seconds.search)
        return SelectionModel(roles=roles, options=options, result=result, profile=table.profile), revision

    def _mark_degenerate(self, roles: ColumnRoles, reason: str) -> tuple[Model, ModelRevision]:
        """Keep the selected features that `roles` still has, and record `reason` why they could not be scored."""
        remaining_features = [name for name in self.selected_attributes if name in roles.candidates]
        result = add_cost_fields(replace(self.result, selected=remaining_features), self.options.costs)
        # A change ratio of 1 makes the next update scan the whole table.
        model = replace(self, roles=roles, result=result, degenerate_reason=reason, change_ratio=1)
        return model, ModelRevision(degenerate_reason=reason)

    @override
    def to_stored_model(self) -> StoredModel:
        summary = SelectionSummary(
            reduct=self.selected_attributes,
            roles=StoredRoles.from_roles(self.roles),
            options=asdict(self.options),
            # A manifest must not contain row values.
            result=replace(self.result, classes={}, suspects=redact_suspects(self.result.suspects)).to_stored_dict(),
            turnover=self.change_ratio,
        )
        return StoredModel(summary)

    @classmethod
    def from_summary(cls, summary: SelectionSummary) -> Self:
        """Restore the model from the `summary` in a manifest."""
        return cls(
            roles=summary.roles.to_roles(),
            options=SelectOptions(**summary.options),
            result=deserialize_result(SelectResult, summary.result),
            change_ratio=summary.turnover,
        )

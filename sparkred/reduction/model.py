"""The model that `reduce` fits and a state keeps up to date."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Self, override

from sparkred.engine.base import Engine
from sparkred.errors import InputError, format_values
from sparkred.io.dataset import Dataset
from sparkred.model import REFIT_REASON_REQUESTED, Model, ModelRevision
from sparkred.model.costs import add_default_costs
from sparkred.model.row_index import RowIndex
from sparkred.model.summary import ReductSummary, StoredAttribute, StoredModel, StoredRoles
from sparkred.options.model import ReduceOptions
from sparkred.pairs.neighbor_counts import can_cache_neighbor_counts
from sparkred.phases import track_phase
from sparkred.preprocessing.change_set import ChangeSet, refresh_profile, update_profile_columns
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.quantiles import Interval
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.sentinels import Sentinel, reject_state_sentinels
from sparkred.progress import Stopwatch
from sparkred.reduction.change_reasons import explain_refit, explain_update
from sparkred.reduction.index_check import verify_from_index
from sparkred.reduction.pair_states import PairStates, count_tracked_subsets
from sparkred.reduction.search import (
    ReductSearchResult,
    prepare_change,
    prepare_table,
    search_full,
    search_incremental,
    should_sample_change,
)
from sparkred.results.base import Timings
from sparkred.results.columns import redact_suspects
from sparkred.results.deserialization import deserialize_result
from sparkred.results.reduce import ReduceResult

logger = logging.getLogger(__name__)

RANGE_TOLERANCE = 0.01  # fraction of an accepted range; the baseline stores rounded bounds
# The `refitted` field of an automatic refit. States store this text, so it must not change.
REFIT_REASON_BECAME_NUMERIC = "{column_names} got a third value, and so became numeric"


@dataclass(frozen=True, kw_only=True)
class ReductModel(Model):
    """A reduct, with the attribute types and radii for which it holds.

    Attributes:
        pair_states: The witnesses and counts that let an update examine only the pairs of a batch.
        accepted_ranges: The minimum and maximum of each numeric attribute at the last fit. A refit does not reject
            sentinel values within them. None unless the model was restored from a state.
    """

    options: ReduceOptions
    result: ReduceResult
    profile: Profile
    pair_states: PairStates
    accepted_ranges: Mapping[str, Interval] | None = None

    @classmethod
    def fit(
        cls, dataset: Dataset, roles: ColumnRoles, options: ReduceOptions, engine: Engine, incremental: bool
    ) -> Self:
        """Find a reduct of `dataset`. If `incremental` is true, also collect the pair states that updates need."""
        table = prepare_table(dataset, roles, options, engine)
        search_result = search_full(table, roles, options)
        collect_pair_states = incremental and not search_result.degenerate_reason
        return cls._from_search_result(search_result, roles, options, collect_pair_states)

    @classmethod
    def _from_search_result(
        cls,
        search_result: ReductSearchResult,
        roles: ColumnRoles,
        options: ReduceOptions,
        collect_pair_states: bool = True,
    ) -> Self:
        table = search_result.table
        pair_states = PairStates()
        if collect_pair_states:
            pair_states = PairStates.from_criterion(
                search_result.criterion, table, search_result.reduct, options, search_result.neighbor_counts
            )
        return cls(
            roles=roles,
            options=options,
            result=search_result.result,
            degenerate_reason=search_result.degenerate_reason,
            profile=table.profile,
            pair_states=pair_states,
        )

    @override
    def update(
        self, change: ChangeSet[Dataset], engine: Engine, search: str | None = None, row_index: RowIndex | None = None
    ) -> tuple[Model, ModelRevision]:
        priced_options = add_default_costs(self.options, self.resolve_roles(change.final).candidates)
        if priced_options is not self.options:
            return replace(self, options=priced_options).update(change, engine, search, row_index)
        options = replace(self.options, search=search or self.options.search)
        if options.search == "exact" and self.result.has_estimated_counts:
            logger.debug("Update plan: full, because --search exact must replace the estimated pair counts.")
            return replace(self, pair_states=self.pair_states.drop_counts())._update_with_scan(change, options, engine)
        if row_index is None:
            logger.debug("Update plan: full, because the table is too small to have a row index.")
        else:
            verified_model = self._try_update_from_index(change, row_index, engine)
            if verified_model is not None:
                return verified_model, ModelRevision(search_seconds=verified_model.result.seconds.search)
        return self._update_with_scan(change, options, engine)

    def _try_update_from_index(self, change: ChangeSet[Dataset], row_index: RowIndex, engine: Engine) -> Self | None:
        """Return the model after `change` if that is small and `row_index` shows that the reduct is still valid."""
        if self.options.uses_neighborhoods or self.options.coverage < 1:
            logger.debug("Update plan: full, because the index check needs coverage 1 and a method that counts pairs.")
            return None
        change_ratio = self.compute_change_ratio(change, engine)
        if change_ratio is None:
            logger.debug("Update plan: full, because too much has changed since the last full update.")
            return None
        stopwatch = Stopwatch()
        with stopwatch.measure_time():
            verification = verify_from_index(
                change, row_index, change_ratio, self.result, self.pair_states, self.profile, self.roles, engine
            )
        if verification is None:
            logger.debug("Update plan: full, because the index check could not prove the reduct.")
            return None
        logger.debug("Update plan: only the index check, which has proven the reduct for this small batch.")
        result, pair_states = verification
        result = replace(result, seconds=Timings(stopwatch.elapsed_seconds))
        return replace(self, result=result, pair_states=pair_states, change_ratio=change_ratio.fraction)

    def _update_with_scan(
        self, change: ChangeSet[Dataset], options: ReduceOptions, engine: Engine
    ) -> tuple[Model, ModelRevision]:
        """Scan all rows of `change`, and search incrementally from the current reduct (the WIDIAR algorithm).

        Refit from scratch instead if a categorical column has become numeric.
        """
        pair_states = self.pair_states
        removed_rows = change.removed
        if removed_rows.row_count > change.retained.row_count:
            # Recounting the retained rows is cheaper than subtracting the removed ones. One partition of those is
            # enough to find example pairs for the explanations.
            pair_states = pair_states.drop_counts()
            removed_rows = replace(removed_rows, partitions=removed_rows.partitions[:1])
        change = ChangeSet(change.retained.cache_columns(engine), removed_rows.cache_columns(engine), change.added)
        roles = self.resolve_roles(change.final)

        uses_pool = should_sample_change(change.final.row_count, roles, options)
        profile, newly_numeric_columns = self.compute_updated_profile(change, engine, skip_numeric=uses_pool)
        retyped_columns = [name for name in newly_numeric_columns if name not in roles.forced]
        if retyped_columns:
            refit_reason = REFIT_REASON_BECAME_NUMERIC.format(column_names=format_values(retyped_columns))
            model, revision = self._refit_with_options(change.final, engine, options, refit_reason)
            return replace(model, profile=self._exclude_new_outliers(model.profile)), revision

        encoded_change, witnesses = prepare_change(change, profile, pair_states, roles, uses_pool, engine)
        if can_cache_neighbor_counts(encoded_change.final, count_tracked_subsets(len(self.selected_attributes))):
            pair_states = pair_states.cache_tables(engine)
        search_result = search_incremental(encoded_change, self.result, pair_states, witnesses, roles, options)
        revision = ModelRevision(
            reasons=explain_update(self.result, search_result, encoded_change, options),
            degenerate_reason=search_result.degenerate_reason,
            search_seconds=search_result.result.seconds.search,
        )
        return self._from_search_result(search_result, roles, self.options), revision

    @track_phase("profile")
    def compute_updated_profile(
        self, change: ChangeSet[Dataset], engine: Engine, skip_numeric: bool = False
    ) -> tuple[Profile, list[str]]:
        """Compute a profile that encodes all rows of `change` with the model's types and radii.

        If `skip_numeric`, the numeric attributes get no missing count, because `sample_change` computes those.

        Returns:
            The profile, and the names of the categorical columns of numbers that now have a third distinct value.
        """
        roles = self.resolve_roles(change.final)
        profile = update_profile_columns(self.profile, roles, self.options, change.final, engine)
        if not profile.attributes:
            raise InputError("The batch would leave the state with no attribute. Pass fewer columns to --retire.")
        return refresh_profile(profile, change.final, change.removed, engine, skip_numeric)

    @override
    def refit(self, dataset: Dataset, engine: Engine) -> tuple[Model, ModelRevision]:
        return self._refit_with_options(dataset, engine, self.options, REFIT_REASON_REQUESTED)

    def _refit_with_options(
        self, dataset: Dataset, engine: Engine, options: ReduceOptions, refit_reason: str
    ) -> tuple[Self, ModelRevision]:
        """Infer types and radii from `dataset` again, and search it with `options`. The model keeps its own options."""
        roles = self.resolve_roles(dataset)
        table = prepare_table(dataset.cache_columns(engine), roles, options, engine)
        reject_state_sentinels(table.dataset, self._find_new_sentinels(table.profile), roles)
        search_result = search_full(table, roles, options, fallback_reduct=self.selected_attributes)
        revision = ModelRevision(
            reasons=explain_refit(self.selected_attributes, search_result.result),
            refit_reason=refit_reason,
            degenerate_reason=search_result.degenerate_reason,
            search_seconds=search_result.result.seconds.search,
        )
        return self._from_search_result(search_result, roles, self.options), revision

    def _find_new_sentinels(self, profile: Profile) -> list[Sentinel]:
        """Return the sentinel values of `profile` that lie outside `accepted_ranges`."""
        if self.accepted_ranges is None:
            return []
        new_sentinels = []
        for sentinel in profile.sentinels:
            if accepted_range := self.accepted_ranges.get(sentinel.column):
                low, high = accepted_range
                tolerance = RANGE_TOLERANCE * (high - low)
                if low - tolerance <= sentinel.value <= high + tolerance:
                    continue
            new_sentinels.append(sentinel)
        return new_sentinels

    def _exclude_new_outliers(self, profile: Profile) -> Profile:
        """Limit `profile.extremes` to `accepted_ranges` and the ranges of the new radii.

        A sentinel value that is still too rare to affect a radius would otherwise enter the baseline in an automatic
        refit, after which neither drift detection nor a later refit would report it.
        """
        accepted_ranges = self.accepted_ranges or {}
        extremes = dict(profile.extremes)
        for attribute in profile.attributes:
            if attribute.name in extremes and attribute.name in accepted_ranges:
                minimum, maximum = extremes[attribute.name]
                accepted_low, accepted_high = accepted_ranges[attribute.name]
                low = max(minimum, min(attribute.low, accepted_low))
                high = min(maximum, max(attribute.high, accepted_high))
                extremes[attribute.name] = (low, high)
        return replace(profile, extremes=extremes)

    @override
    def detach_from_engine(self) -> Model:
        return replace(self, pair_states=self.pair_states.load_into_memory())

    @override
    def to_stored_model(self) -> StoredModel:
        # A manifest must not contain row values.
        redacted_result = replace(self.result, witnesses={}, classes={}, suspects=redact_suspects(self.result.suspects))
        summary = ReductSummary(
            reduct=self.selected_attributes,
            roles=StoredRoles.from_roles(self.roles),
            options=asdict(self.options),
            result=redacted_result.to_stored_dict(),
            attributes=[StoredAttribute.from_attribute(attribute) for attribute in self.profile.attributes],
            delta=self.profile.delta,
            left_out=self.profile.exclusion_reasons,
            is_estimate=self.result.is_estimate,
            turnover=self.change_ratio,
        )
        return StoredModel(summary, self.pair_states.tables)

    @classmethod
    def from_summary(cls, summary: ReductSummary, pair_state_tables: Mapping[str, Dataset]) -> Self:
        """Restore the model from the `summary` in a manifest and the state's `pair_state_tables`."""
        attributes = [stored_attribute.to_attribute() for stored_attribute in summary.attributes]
        accepted_ranges = {
            attribute.name: (attribute.low, attribute.high) for attribute in attributes if attribute.numeric
        }
        if summary.baseline:  # absent in a manifest of format 1
            accepted_ranges |= {
                name: column.extremes for name, column in summary.baseline.columns.items() if column.range
            }
        return cls(
            roles=summary.roles.to_roles(),
            options=ReduceOptions(**summary.options),
            result=deserialize_result(ReduceResult, summary.result),
            profile=Profile(attributes, summary.delta, summary.left_out, summary.roles.label),
            pair_states=PairStates(pair_state_tables),
            accepted_ranges=accepted_ranges,
            change_ratio=summary.turnover,
        )

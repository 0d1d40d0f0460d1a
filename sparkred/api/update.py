"""Implement `sparkred.update`: merge a batch into a state, update its model, and commit both."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from sparkred.api.context import CommandContext, open_context
from sparkred.api.dispatch import UNSET, define_public_function, run_command
from sparkred.api.models import restore_model
from sparkred.api.versions import build_version_result
from sparkred.engine.base import Engine
from sparkred.errors import RefusedBatchError, format_values
from sparkred.model import ModelRevision
from sparkred.model.baseline import build_baseline
from sparkred.model.summary import ReductSummary, StoredModel
from sparkred.options.base import NameList, PathOrUri, WeightMapping
from sparkred.options.batch import EXIT_BATCH_NOT_APPLIED, BatchOptions
from sparkred.options.commands import InMemoryInput, UpdateCommand
from sparkred.options.read import ReadOptions
from sparkred.phases import set_phase_size, track_phase
from sparkred.results.drift import DriftAlert
from sparkred.results.versions import MODEL_CHANGE_FIELDS, BatchCounts, UpdateResult
from sparkred.state.data.row_index import open_row_index
from sparkred.state.drift.measure import measure_drift
from sparkred.state.merge.batch import Batch
from sparkred.state.merge.batch_reader import read_batch
from sparkred.state.merge.plan import MergePlan, plan_merge
from sparkred.state.merge.renames import RenamedStateVersion, apply_column_renames
from sparkred.state.metadata.history import find_applied_batch, find_update
from sparkred.state.metadata.manifest import VersionData
from sparkred.state.metadata.replay import restore_outcome
from sparkred.state.metadata.transaction import Transaction, open_latest_version, run_transaction
from sparkred.state.metadata.version import StateVersion

logger = logging.getLogger(__name__)


@define_public_function(UpdateCommand)
def update(
    state: PathOrUri,
    add: PathOrUri | InMemoryInput | None = None,
    delete: PathOrUri | InMemoryInput | None = None,
    add_columns: PathOrUri | InMemoryInput | None = None,
    *,
    op: str | None = None,
    order: NameList = (),
    reset_positions: bool = False,
    expire: str | None = None,
    before: str | None = None,
    retire: NameList = (),
    rename: NameList = (),
    merge_schema: bool = False,
    batch_id: str | None = None,
    erase_labels: bool = False,
    force: bool = False,
    dry_run: bool = False,
    fail_on: NameList = (),
    reject_on: NameList = (),
    drift_threshold: NameList | WeightMapping = (),
    drift_ignore: NameList = (),
    changes: PathOrUri | InMemoryInput | None = None,
    snapshot: PathOrUri | InMemoryInput | None = None,
    search: str | None = None,
    format: str | None = UNSET,
    delimiter: str | None = UNSET,
    quote: str | None = UNSET,
    encoding: str | None = UNSET,
    no_header: bool = UNSET,
    header: bool = UNSET,
    skip_rows: int = UNSET,
    header_rows: int | None = UNSET,
    sheet: str | int | None = UNSET,
    missing: NameList | None = UNSET,
    case: str | None = UNSET,
    decimal: str | None = UNSET,
    thousands: str | None = UNSET,
    date_format: str | None = UNSET,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> UpdateResult:
    """Apply a batch of changes to `state`, and update its reduct, selection or rules incrementally.

    `add` contains new and changed rows, or only ids and labels. `delete` contains the id column, or is a list of ids.
    `changes` is a change feed, such as Delta's or Debezium's. `snapshot` is the entire table. `add_columns` contains
    the id column and new columns. Each can be a path, a pandas, Polars or Arrow table, or a Spark DataFrame.
    Files are read with the options of the state's first table, except for the read options that are passed here.

    Returns:
        The new version, with the batch's row counts, the changes to the model, and any drift. If the batch has already
        been applied, nothing is committed, and the result repeats that of the first run with `replayed` set.
        If `reject_on` rejects the batch, nothing is committed or raised, and the result has `rejected_on` set.

    Raises:
        InputError: An option or the batch is invalid, or there is no state at `state`.
        RefusedBatchError: The batch resembles a faulty export, such as a mass delete, and `force` is not set.
        CommitConflictError: Other writers committed first on every attempt.
        CorruptStateError: A file of the state is missing or corrupt.

    >>> import sparkred, tempfile
    >>> table = {"id": [1, 2, 3], "a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": ["yes", "no", "no"]}
    >>> _ = sparkred.reduce(table, label="y", id="id", state=(state := tempfile.mkdtemp()))
    >>> result = sparkred.update(state, delete=[3])
    >>> result.reduct, result.removed, result.version
    (['a'], ['b'], 2)
    """
    return run_command(UpdateCommand, _run_update, locals())


def _run_update(command: UpdateCommand) -> UpdateResult:
    _validate_against_state(command)
    with open_context(command, *command.batch_tables.values()) as context:
        batch_reader = _CachingBatchReader(command, context.engine)

        def replay_or_apply_batch(transaction: Transaction) -> UpdateResult:
            batch = batch_reader.get_batch(transaction.base)
            replayed_result = _replay_batch(transaction.base, batch, context)
            return replayed_result or _apply_batch(transaction, batch, command.search, context)

        def rename_columns(state: StateVersion) -> StateVersion:
            return apply_column_renames(state, command.rename)

        with _set_refusal_exit_code([*command.fail_on, *command.reject_on]):
            result = run_transaction(command.state, replay_or_apply_batch, prepare_base=rename_columns)
    _log_alerts(result)
    return result


def _log_alerts(result: UpdateResult) -> None:
    """Log the findings in `result` on which an operator may need to act."""
    if result.unmerged_columns:
        logger.warning(
            "New columns were not stored: %s. To store them, run an update with --merge-schema.",
            format_values(result.unmerged_columns),
            extra={"event": "unmerged_columns"},
        )
    for alert in result.drifted:
        message = replace(alert, values=[]).message
        details = f"{alert.kind}, score {alert.score}, threshold {alert.threshold}"
        fields: dict[str, Any] = {"event": "drift", "column": alert.column, "kind": alert.kind}
        fields |= {"score": alert.score, "threshold": alert.threshold}
        logger.warning("Drift in column %r (%s): %s.", alert.column, details, message, extra=fields)
    if result.refusal:
        logger.warning("Degenerate model: %s", result.refusal, extra={"event": "refusal"})
    if result.exit_code:
        level, event = (logging.ERROR, "rejected") if result.rejected_on else (logging.WARNING, "alert")
        logger.log(level, result.describe_exit_code(), extra={"event": event, "exit_code": result.exit_code})


def _validate_against_state(command: UpdateCommand) -> None:
    """Raise InputError for a wrong `state`, `rename` or `search` in `command`, before Spark takes time to start."""
    state = apply_column_renames(open_latest_version(command.state), command.rename)
    if not isinstance(state.content.summary, ReductSummary):
        command.reject_options_if_set([("search", "to a state created by `select` or `rules`")])


@contextmanager
def _set_refusal_exit_code(conditions: NameList) -> Iterator[None]:
    """Set the exit code of a RefusedBatchError to `EXIT_BATCH_NOT_APPLIED` if `conditions` include "refusal"."""
    try:
        yield
    except RefusedBatchError as error:
        if "refusal" in conditions:
            error.exit_code = EXIT_BATCH_NOT_APPLIED
        raise


class _CachingBatchReader:
    """Reads the batch of an update once, and again on a retry only if the metadata that it depends on has changed."""

    def __init__(self, command: UpdateCommand, engine: Engine) -> None:
        self._command = command
        self._engine = engine
        self._cache_key: object = None
        self._cached_batch: Batch | None = None

    def get_batch(self, state: StateVersion) -> Batch:
        """Return the batch, read with the schema and read options of `state`."""
        command = self._command
        content = self._restore_read_options(state)
        cache_key = (content.shape, content.delta_version, content.drift_thresholds)
        if self._cached_batch is None or self._cache_key != cache_key:
            batch_options = command.extract_options(BatchOptions)
            read_overrides = command.get_explicit_values(ReadOptions)
            self._cached_batch = read_batch(command.batch_tables, batch_options, read_overrides, content, self._engine)
            self._cache_key = cache_key
        return self._cached_batch

    def _restore_read_options(self, state: StateVersion) -> VersionData:
        """Return the content of `state`. If the batch id has been applied, it has the read options of that update."""
        batch_id = self._command.batch_id
        applied_entry = find_update(state.history, batch_id) if batch_id else None
        if applied_entry is None or applied_entry.read_options is None:
            return state.content
        return replace(state.content, shape=replace(state.content.shape, read_options=applied_entry.read_options))


@dataclass(frozen=True)
class _ModelUpdate:
    """The effect of a batch on the model. The defaults describe a batch that changes no row.

    Attributes:
        model: The updated model, or None if the stored one stays.
        revision: How the model changed, and why.
        drift_alerts: The columns whose distribution in the batch differs from the baseline.
        alerts: The conditions that occurred, among those that the option `fail_on` accepts.
    """

    model: StoredModel | None = None
    revision: ModelRevision = field(default_factory=ModelRevision)
    drift_alerts: list[DriftAlert] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)


def _replay_batch(state: StateVersion, batch: Batch, context: CommandContext) -> UpdateResult | None:
    """Return the result of the update that has already applied `batch` to `state`, or None if there is none."""
    content = state.content
    merges_columns = batch.options.merge_schema and batch.new_columns
    changes_metadata = merges_columns or batch.drift_thresholds != content.drift_thresholds
    if changes_metadata and batch.options.batch_id is None:
        return None
    applied_entry = find_applied_batch(state.history, batch, content.shape.id_column_names, content.delta_version)
    if applied_entry is None:
        return None
    if changes_metadata:
        logger.warning("A replay stores no new column or drift threshold. To store them, omit --batch-id or change it.")
    result = _build_result(state, state, batch, BatchCounts(), _ModelUpdate(alerts=applied_entry.alerts), context)
    result = restore_outcome(result, applied_entry, state.directory)
    return replace(result, replayed=True, applied_in=applied_entry.version)


def _apply_batch(transaction: Transaction, batch: Batch, search: str | None, context: CommandContext) -> UpdateResult:
    """Merge `batch` into the base version of `transaction`, update the model, and commit both.

    A dry run and a rejected batch return before anything is written.
    """
    base = transaction.base
    plan = plan_merge(transaction, batch, context.engine)
    model_update = _ModelUpdate()
    if plan.counts.has_table_changes:
        model_update = _update_model(base.load_model(), plan, search, context.engine)
    result = _build_result(base, plan.preview_version(model_update.model), batch, plan.counts, model_update, context)
    if rejected_on := [alert for alert in model_update.alerts if alert in batch.options.reject_on]:
        stored_state = base.original if isinstance(base, RenamedStateVersion) else base
        stored_fields = vars(build_version_result(stored_state, stored_state, model_update.revision, context))
        state_fields = {name: value for name, value in stored_fields.items() if name not in MODEL_CHANGE_FIELDS}
        return replace(result, **state_fields, rejected_on=rejected_on)
    if batch.options.dry_run:
        return result
    version = plan.commit_version(model_update.model, result, model_update.alerts).version
    return replace(
        result,
        version=version,
        applied_in=version if version > base.version else None,
        bytes_written=transaction.bytes_written,
        seconds=context.measure_timings(model_update.revision.search_seconds),
    )


@track_phase("search")
def _update_model(stored_model: StoredModel, plan: MergePlan, search: str | None, engine: Engine) -> _ModelUpdate:
    """Measure the drift of the rows that `plan` changes, and update `stored_model` for them."""
    model = restore_model(stored_model)
    change_set = plan.to_change_set()
    # A state of format 1 has no stored baseline.
    baseline = stored_model.summary.baseline or build_baseline(model.result, model.profile)
    drift = measure_drift(baseline, plan, change_set)
    set_phase_size(change_set.final.row_count, change_set.final.estimated_bytes)
    model, revision = model.update(change_set, engine, search, open_row_index(change_set))
    is_refitted = bool(revision.refit_reason)  # A refit resets the baseline and the ranges.
    return _ModelUpdate(
        model=model.to_stored_model_with_baseline(None if is_refitted else drift.baseline),
        revision=revision,
        drift_alerts=drift.alerts,
        alerts=_list_alerts(stored_model.summary.reduct, model.selected_attributes, revision, drift.alerts),
    )


def _list_alerts(
    old_attributes: Sequence[str],
    new_attributes: Sequence[str],
    revision: ModelRevision,
    drift_alerts: Sequence[DriftAlert],
) -> list[str]:
    """Return the conditions that an update has met, by the names that the option `fail_on` accepts."""
    alerts = []
    if revision.rules_changed or set(new_attributes) != set(old_attributes):
        alerts.append("change")
    if drift_alerts:
        alerts.append("drift")
    if revision.degenerate_reason:
        alerts.append("refusal")
    return alerts


def _build_result(
    old_state: StateVersion,
    new_state: StateVersion,
    batch: Batch,
    counts: BatchCounts,
    model_update: _ModelUpdate,
    context: CommandContext,
) -> UpdateResult:
    """Return the result of an update from `old_state` to `new_state`, without the fields that a commit sets."""
    latest_delta_version = batch.resolve_delta_version(old_state.content.delta_version)
    return UpdateResult(
        **vars(build_version_result(old_state, new_state, model_update.revision, context)),
        **vars(counts),
        drifted=model_update.drift_alerts,
        failed_on=[alert for alert in model_update.alerts if alert in batch.options.fail_on],
        replayed=False,
        batch_id=batch.options.batch_id,
        applied_in=None,
        latest_source_version=latest_delta_version.version if latest_delta_version else None,
        dry_run=batch.options.dry_run,
        bytes_written=0,
    )

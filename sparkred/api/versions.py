"""Implement `sparkred.history`, `sparkred.rollback` and `sparkred.vacuum`, which manage the versions of a state."""

import logging
from dataclasses import fields, replace
from datetime import timedelta
from typing import Any

import msgspec

from sparkred.api.context import CommandContext, open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.model import ModelRevision
from sparkred.options.base import PathOrUri
from sparkred.options.commands import HistoryCommand, RollbackCommand, VacuumCommand
from sparkred.results.deserialization import deserialize_fit_result, deserialize_result
from sparkred.results.drift import format_thresholds
from sparkred.results.history import HistoryResult, VacuumResult, VersionInfo
from sparkred.results.rules import RulesResult, diff_rules
from sparkred.results.select import SelectResult
from sparkred.results.versions import VersionResult, diff_attributes
from sparkred.state.metadata.history import get_current_time, iter_lineage
from sparkred.state.metadata.transaction import Transaction, read_latest_version, restore_version, run_transaction
from sparkred.state.metadata.vacuum import vacuum_state
from sparkred.state.metadata.version import StateVersion

logger = logging.getLogger(__name__)


@define_public_function(HistoryCommand)
def history(state: PathOrUri) -> HistoryResult:
    """List the versions of `state`, with the source version, row counts, schema changes and alerts of each.

    Returns:
        One record for each version, oldest first, including the expired versions and those that were rolled back.

    Raises:
        InputError: There is no state at `state`.
        CorruptStateError: The latest manifest is corrupt, or the history cannot be recovered.

    >>> import sparkred, tempfile
    >>> table = {"id": [1, 2, 3], "a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": ["yes", "no", "no"]}
    >>> _ = sparkred.reduce(table, label="y", id="id", state=(state := tempfile.mkdtemp()))
    >>> [(entry.version, entry.added) for entry in sparkred.history(state).versions]
    [(1, ['a', 'b'])]
    """
    return run_command(HistoryCommand, _run_history, locals())


def _run_history(command: HistoryCommand) -> HistoryResult:
    return read_latest_version(command.state, _build_history_result)


def _build_history_result(state: StateVersion) -> HistoryResult:
    latest_entry = state.history[-1]
    summary = msgspec.to_builtins(state.load_model().summary)
    return HistoryResult(
        version=state.version,
        rows=latest_entry.rows,
        reduct=latest_entry.reduct,
        versions=_list_versions(state),
        summary=summary,
        task=summary["task"],
        drift_thresholds=state.content.drift_thresholds,
    )


def _list_versions(state: StateVersion) -> list[VersionInfo]:
    """Convert each history entry of `state` to its public record, with the changes since the previous entry."""
    lineage_versions = {entry.version for entry in iter_lineage(state.history)}
    public_fields = {field.name for field in fields(VersionInfo)}
    versions = []
    previous_attributes: list[str] = []
    for entry in state.history:
        new_names = dict(entry.renamed)
        renamed_attributes = [new_names.get(name, name) for name in previous_attributes]
        added, removed = diff_attributes(renamed_attributes, entry.reduct)
        entry_fields = entry.outcome | {field.name: getattr(entry, field.name) for field in fields(entry)}
        entry_fields |= {"added": added, "removed": removed}
        if entry.operation == "update" and not entry.outcome:  # Early releases did not record these counts.
            entry_fields |= dict.fromkeys(["unchanged", "expired", "stale"])
        versions.append(
            VersionInfo(
                **{name: value for name, value in entry_fields.items() if name in public_fields},
                in_effect=entry.version in lineage_versions,
                restorable=entry.version >= state.manifest.oldest,
            )
        )
        previous_attributes = entry.reduct
    return versions


@define_public_function(RollbackCommand)
def rollback(
    state: PathOrUri,
    version: int | str,
    *,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> VersionResult:
    """Restore the rows and the model of an earlier `version` of `state`, and commit them as a new version.

    The batches after `version` no longer count as applied, so they can be sent again. The columns, the stored options
    and the drift thresholds are restored too.

    Returns:
        The new version, with the attributes that the rollback added and removed.

    Raises:
        InputError: There is no state at `state`, or `version` does not exist or has expired.
        CommitConflictError: Other writers committed first on every attempt.
        CorruptStateError: A file that `version` requires is missing or corrupt.

    >>> import sparkred, tempfile
    >>> table = {"id": [1, 2, 3], "a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": ["yes", "no", "no"]}
    >>> _ = sparkred.reduce(table, label="y", id="id", state=(state := tempfile.mkdtemp()))
    >>> _ = sparkred.update(state, delete=[3])
    >>> result = sparkred.rollback(state, 1)
    >>> result.rows, result.version
    (3, 3)
    """
    return run_command(RollbackCommand, _run_rollback, locals())


def _run_rollback(command: RollbackCommand) -> VersionResult:
    version = int(command.version)
    with open_context(command) as context:

        def commit_rollback(transaction: Transaction) -> VersionResult:
            new_state = restore_version(transaction, version, context.engine)
            old_thresholds = transaction.base.content.drift_thresholds
            if old_thresholds and old_thresholds != new_state.content.drift_thresholds:
                logger.warning(
                    "The rollback replaced these drift thresholds: %s. To keep them, pass them to "
                    "`sparkred update --drift-threshold`.",
                    format_thresholds(old_thresholds),
                )
            result = build_version_result(transaction.base, new_state, ModelRevision(), context)
            return replace(result, restored=version)

        return run_transaction(command.state, commit_rollback, skip_corrupt=True)


@define_public_function(VacuumCommand)
def vacuum(
    state: PathOrUri,
    *,
    retain_days: float = 7,
    erase_days: float = 30,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> VacuumResult:
    """Compact `state`, and remove the versions that were superseded more than `retain_days` ago.

    Deleted rows that no retained version contains are erased every `erase_days`, and sooner where that is cheap.
    Their values are also erased from the model, as docs/maintenance.md describes. A rule whose class has been erased
    then predicts the largest remaining class. A rounded range or threshold can equal a deleted value by chance.

    Returns:
        The latest and the oldest retained version, and the amount of data that was removed and written.

    Raises:
        InputError: There is no state at `state`, or an option is invalid.
        CommitConflictError: Other writers committed first on every attempt.
        CorruptStateError: A file that a retained version requires is missing or corrupt.

    >>> import sparkred, tempfile
    >>> table = {"id": [1, 2, 3], "a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": ["yes", "no", "no"]}
    >>> _ = sparkred.reduce(table, label="y", id="id", state=(state := tempfile.mkdtemp()))
    >>> _ = sparkred.update(state, delete=[3])
    >>> sparkred.vacuum(state, retain_days=0).oldest_version
    3
    """
    return run_command(VacuumCommand, _run_vacuum, locals())


def _run_vacuum(command: VacuumCommand) -> VacuumResult:
    # Imported lazily: `update` imports this module, and must not load the rule learner.
    from sparkred.api.erasure import erase_deleted_values

    cutoff = get_current_time() - timedelta(days=command.retain_days) if command.retain_days else None
    erase_interval = timedelta(days=command.erase_days)
    with open_context(command) as context:
        outcome = vacuum_state(command.state, cutoff, erase_interval, context.engine, erase_deleted_values)
        return VacuumResult(
            outcome.state.version,
            outcome.state.manifest.oldest,
            outcome.removed_file_count,
            outcome.bytes_removed,
            outcome.bytes_written,
            context.measure_timings(),
        )


def build_version_result(
    old_state: StateVersion, new_state: StateVersion, revision: ModelRevision, context: CommandContext
) -> VersionResult:
    """Describe the model of `new_state`, and how it differs from that of `old_state`."""
    entry = new_state.manifest.recent[-1]
    state_schema = new_state.content.shape
    old_summary = old_state.load_model().summary
    added, removed = diff_attributes(old_summary.reduct, entry.reduct)
    result = VersionResult(
        reduct=entry.reduct,
        added=added,
        removed=removed,
        rows=entry.rows,
        version=entry.version,
        id=state_schema.id_column,
        label=state_schema.label_column,
        read_options=state_schema.read_options,
        reasons=revision.reasons,
        refitted=revision.refit_reason,
        refusal=revision.degenerate_reason,
        source_version=new_state.content.source_version,
        drift_thresholds=new_state.content.drift_thresholds,
        seconds=context.measure_timings(revision.search_seconds),
    )
    fit_result = deserialize_fit_result(new_state.load_model().summary.result)
    if isinstance(fit_result, RulesResult):
        rule_changes = diff_rules(deserialize_result(RulesResult, old_summary.result), fit_result)
        return replace(result, rules=fit_result.rules, default=fit_result.default, **rule_changes)
    result = replace(result, suspects=fit_result.suspects, cost=fit_result.cost)
    if isinstance(fit_result, SelectResult):
        return replace(result, selected=fit_result.selected)
    return replace(
        result,
        predictors=fit_result.predictors,
        unconfirmed=fit_result.unconfirmed,
        started_from=fit_result.started_from,
        delta=fit_result.delta,
        pairs=fit_result.pairs,
        positive_rows=fit_result.positive_rows,
        is_estimate=fit_result.is_estimate,
        estimated=fit_result.estimated,
    )

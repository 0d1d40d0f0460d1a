"""Exact, incremental attribute reduction for large, incomplete, weakly labelled tables."""

from typing import TYPE_CHECKING

import lazy_loader

from sparkred.errors import CommitConflictError as CommitConflictError
from sparkred.errors import CorruptStateError as CorruptStateError
from sparkred.errors import ExecutionError as ExecutionError
from sparkred.errors import InputError as InputError
from sparkred.errors import RefusedBatchError as RefusedBatchError
from sparkred.errors import SparkredError as SparkredError
from sparkred.errors import StorageError as StorageError

__version__ = "0.3.0"

if TYPE_CHECKING:
    from sparkred.api.apply import apply as apply
    from sparkred.api.describe import describe as describe
    from sparkred.api.discretize import discretize as discretize
    from sparkred.api.evaluate import evaluate as evaluate
    from sparkred.api.load import load as load
    from sparkred.api.predict import predict as predict
    from sparkred.api.reduce import reduce as reduce
    from sparkred.api.reducts import reducts as reducts
    from sparkred.api.refit import refit as refit
    from sparkred.api.regions import regions as regions
    from sparkred.api.report import plot as plot
    from sparkred.api.report import report as report
    from sparkred.api.rules import rules as rules
    from sparkred.api.select import select as select
    from sparkred.api.sql import sql as sql
    from sparkred.api.update import update as update
    from sparkred.api.verify import verify as verify
    from sparkred.api.versions import history as history
    from sparkred.api.versions import rollback as rollback
    from sparkred.api.versions import vacuum as vacuum
    from sparkred.results.base import CommandResult as CommandResult
    from sparkred.results.base import ResultRecord as ResultRecord
    from sparkred.results.base import Timings as Timings
    from sparkred.results.classification import ClassificationMetrics as ClassificationMetrics
    from sparkred.results.classification import ClassMetrics as ClassMetrics
    from sparkred.results.column_table import ColumnDecision as ColumnDecision
    from sparkred.results.column_table import ColumnListResult as ColumnListResult
    from sparkred.results.columns import AttributeInfo as AttributeInfo
    from sparkred.results.columns import DropReason as DropReason
    from sparkred.results.columns import FitResult as FitResult
    from sparkred.results.domains import ColumnDomain as ColumnDomain
    from sparkred.results.drift import DriftAlert as DriftAlert
    from sparkred.results.evaluate import EvaluateResult as EvaluateResult
    from sparkred.results.evaluate import FoldInfo as FoldInfo
    from sparkred.results.history import HistoryResult as HistoryResult
    from sparkred.results.history import VacuumResult as VacuumResult
    from sparkred.results.history import VersionInfo as VersionInfo
    from sparkred.results.reduce import DryRunEstimate as DryRunEstimate
    from sparkred.results.reduce import PairCoverageInfo as PairCoverageInfo
    from sparkred.results.reduce import ReduceResult as ReduceResult
    from sparkred.results.reduce import ReduceStep as ReduceStep
    from sparkred.results.reduce import WitnessInfo as WitnessInfo
    from sparkred.results.reducts import ReductsResult as ReductsResult
    from sparkred.results.rules import DecisionRule as DecisionRule
    from sparkred.results.rules import RuleCondition as RuleCondition
    from sparkred.results.rules import RulesResult as RulesResult
    from sparkred.results.scores import EvaluationMetrics as EvaluationMetrics
    from sparkred.results.scores import ModelScore as ModelScore
    from sparkred.results.scores import ScoreCurvePoint as ScoreCurvePoint
    from sparkred.results.select import AttributeSwap as AttributeSwap
    from sparkred.results.select import SelectResult as SelectResult
    from sparkred.results.select import SelectStep as SelectStep
    from sparkred.results.sql import SqlResult as SqlResult
    from sparkred.results.tables import ApplyResult as ApplyResult
    from sparkred.results.tables import AttributeDescription as AttributeDescription
    from sparkred.results.tables import ClassRegions as ClassRegions
    from sparkred.results.tables import ConflictingRow as ConflictingRow
    from sparkred.results.tables import DescribeResult as DescribeResult
    from sparkred.results.tables import DiscretizeResult as DiscretizeResult
    from sparkred.results.tables import RegionsResult as RegionsResult
    from sparkred.results.tables import ReportResult as ReportResult
    from sparkred.results.tradeoff import TradeoffPoint as TradeoffPoint
    from sparkred.results.verify import VerifyResult as VerifyResult
    from sparkred.results.versions import AttributeChange as AttributeChange
    from sparkred.results.versions import BatchCounts as BatchCounts
    from sparkred.results.versions import UpdateResult as UpdateResult
    from sparkred.results.versions import VersionResult as VersionResult
else:  # each name is imported on first use, which keeps `sparkred --help` instant
    _NAMES_BY_MODULE = {
        "api.apply": ["apply"],
        "api.describe": ["describe"],
        "api.discretize": ["discretize"],
        "api.evaluate": ["evaluate"],
        "api.load": ["load"],
        "api.predict": ["predict"],
        "api.sql": ["sql"],
        "api.reduce": ["reduce"],
        "api.reducts": ["reducts"],
        "api.refit": ["refit"],
        "api.regions": ["regions"],
        "api.report": ["plot", "report"],
        "api.rules": ["rules"],
        "api.select": ["select"],
        "api.update": ["update"],
        "api.verify": ["verify"],
        "api.versions": ["history", "rollback", "vacuum"],
        "results.base": ["CommandResult", "ResultRecord", "Timings"],
        "results.classification": ["ClassMetrics", "ClassificationMetrics"],
        "results.column_table": ["ColumnDecision", "ColumnListResult"],
        "results.columns": ["AttributeInfo", "DropReason", "FitResult"],
        "results.domains": ["ColumnDomain"],
        "results.drift": ["DriftAlert"],
        "results.evaluate": ["EvaluateResult", "FoldInfo"],
        "results.history": ["HistoryResult", "VacuumResult", "VersionInfo"],
        "results.reduce": ["DryRunEstimate", "PairCoverageInfo", "ReduceResult", "ReduceStep", "WitnessInfo"],
        "results.reducts": ["ReductsResult"],
        "results.rules": ["DecisionRule", "RuleCondition", "RulesResult"],
        "results.sql": ["SqlResult"],
        "results.scores": ["EvaluationMetrics", "ModelScore", "ScoreCurvePoint"],
        "results.select": ["AttributeSwap", "SelectResult", "SelectStep"],
        "results.tables": [
            "ApplyResult",
            "AttributeDescription",
            "ClassRegions",
            "ConflictingRow",
            "DescribeResult",
            "DiscretizeResult",
            "RegionsResult",
            "ReportResult",
        ],
        "results.tradeoff": ["TradeoffPoint"],
        "results.verify": ["VerifyResult"],
        "results.versions": [
            "AttributeChange",
            "BatchCounts",
            "UpdateResult",
            "VersionResult",
        ],
        "errors": [
            "CommitConflictError",
            "CorruptStateError",
            "ExecutionError",
            "InputError",
            "RefusedBatchError",
            "SparkredError",
            "StorageError",
        ],
    }
    __getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_NAMES_BY_MODULE)

"""One dataclass for each command, which declares and validates its parameters for both Python and the CLI."""

from sparkred.options.commands.base import (
    POSITIONAL_ARGUMENT_HELP,
    Command,
    InMemoryInput,
    NewStateOptions,
    StateCommand,
    TableCommand,
)
from sparkred.options.commands.search import (
    EvaluateCommand,
    ReduceCommand,
    ReductsCommand,
    RulesCommand,
    SelectCommand,
    VerifyCommand,
)
from sparkred.options.commands.sql import SqlCommand
from sparkred.options.commands.state import HistoryCommand, RefitCommand, RollbackCommand, UpdateCommand, VacuumCommand
from sparkred.options.commands.tables import (
    ApplyCommand,
    DescribeCommand,
    DiscretizeCommand,
    PredictCommand,
    RegionsCommand,
    ReportCommand,
)

__all__ = [
    "COMMANDS",
    "POSITIONAL_ARGUMENT_HELP",
    "ApplyCommand",
    "Command",
    "DescribeCommand",
    "DiscretizeCommand",
    "EvaluateCommand",
    "HistoryCommand",
    "InMemoryInput",
    "NewStateOptions",
    "PredictCommand",
    "ReduceCommand",
    "ReductsCommand",
    "RefitCommand",
    "RegionsCommand",
    "ReportCommand",
    "RollbackCommand",
    "RulesCommand",
    "SelectCommand",
    "SqlCommand",
    "StateCommand",
    "TableCommand",
    "UpdateCommand",
    "VacuumCommand",
    "VerifyCommand",
]

# In the order of `sparkred --help`.
COMMANDS: dict[str, type[Command]] = {
    "reduce": ReduceCommand,
    "verify": VerifyCommand,
    "reducts": ReductsCommand,
    "select": SelectCommand,
    "rules": RulesCommand,
    "predict": PredictCommand,
    "sql": SqlCommand,
    "update": UpdateCommand,
    "history": HistoryCommand,
    "rollback": RollbackCommand,
    "refit": RefitCommand,
    "vacuum": VacuumCommand,
    "apply": ApplyCommand,
    "evaluate": EvaluateCommand,
    "report": ReportCommand,
    "describe": DescribeCommand,
    "regions": RegionsCommand,
    "discretize": DiscretizeCommand,
}

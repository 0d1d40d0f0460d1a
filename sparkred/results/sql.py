"""The result of `sql`."""

from dataclasses import dataclass
from typing import override

from sparkred.results.base import CommandResult
from sparkred.results.formatting import DisplaySection


@dataclass(frozen=True, repr=False)
class SqlResult(CommandResult):
    """The result of `sql`. It prints as the SQL expression alone.

    Attributes:
        sql: The `CASE` expression that applies the rules.
        dialect: The SQL dialect, `spark`, `duckdb` or `postgresql`.
    """

    sql: str
    dialect: str

    @override
    def build_sections(self) -> list[DisplaySection]:
        return list(self.sql.split("\n"))

    def __repr__(self) -> str:
        return self.sql

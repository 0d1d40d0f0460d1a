"""Options that select the execution engine, its resources, and what is logged."""

import re
from dataclasses import dataclass
from typing import Any, override

from sparkred.options.base import OptionGroup, PathOrUri, declare_option

MIN_MEMORY_BYTES = 64 << 20
MAX_THREADS = 100_000
BYTES_PER_UNIT = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(OptionGroup):
    """The engine and its resources. None of these options affects a result."""

    master: str | None = declare_option(
        None,
        "Run on Spark with this master: local[*], spark://..., yarn, sc://... for Spark Connect, or `session` for the "
        "current session. Default: run on threads in this process.",
        "URL",
    )
    spark: Any = declare_option(
        None, "The Spark session to run on. Default: the session of an input Spark DataFrame, if any.", has_flag=False
    )
    threads: int | None = declare_option(
        None,
        "The number of concurrent tasks. In process, each needs 64m of --memory. Default: the number of cores.",
        "N",
    )
    memory: str | None = declare_option(
        None,
        "The memory target for each process, such as 512m or 4g. Libraries use about 0.4 GB more. "
        "Default: 4g, or 1.5g on Spark.",
        "SIZE",
    )
    work_dir: PathOrUri | None = declare_option(
        None,
        "The directory for temporary files, such as encoded rows that do not fit in memory. On Spark, every executor "
        "must be able to reach it. Default: the system's temporary directory, or none on a cluster.",
        "DIR",
    )

    @override
    def validate_values(self) -> None:
        has_valid_threads = self.threads is None or 1 <= self.threads <= MAX_THREADS
        self.check_option("threads", has_valid_threads, f"an integer from 1 to {MAX_THREADS:,}")
        has_valid_memory = self.memory is None or (self.memory_bytes or 0) >= MIN_MEMORY_BYTES
        self.check_option("memory", has_valid_memory, "a size of at least 64m, such as 512m or 4g")

    @property
    def memory_bytes(self) -> int | None:
        """The value of `memory` in bytes, or None if it is unset or malformed."""
        match = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[mgt])i?b?", (self.memory or "").strip().lower())
        return int(float(match["number"]) * BYTES_PER_UNIT[match["unit"]]) if match else None


@dataclass(frozen=True, kw_only=True)
class LogOptions(OptionGroup):
    """The options that select and format log records. Only the command line has them: Python callers use `logging`."""

    quiet: bool = declare_option(False, "Print only errors on stderr, without progress or notices.")
    log_level: str | None = declare_option(
        None,
        "Log at this level, with timestamps. `info` reports what was read, found and committed, and `debug` adds the "
        "plan and each phase. Default: only progress and notices, or `info` for JSON and under spark-submit.",
        choices=("debug", "info", "warning", "error"),
    )
    log_format: str = declare_option(
        "text", "With `json`, each line of stderr is one JSON object.", choices=("text", "json")
    )

    @override
    def __post_init__(self) -> None:
        for name in ("log_level", "log_format"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, value.lower())
        super().__post_init__()

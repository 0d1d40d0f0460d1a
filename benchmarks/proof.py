"""Time the guided proof in process, in this checkout and in the last release, and measure the data that each writes.

Usage: python benchmarks/proof.py [--verify] [--repeat N] [--current-only] [CASE ...]

The release needs over an hour for `numeric-10m`, so that case runs only in this checkout, and is never verified.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from common import PROJECT_ROOT, cache_table, generate_table, get_dataset_path
from release import EXAMPLE_PATH, prepare_release_checkout, run_in_checkout
from run import print_markdown_tables

PERTURBED_FRACTION = 0.03
BYTES_PER_GIGABYTE = 1e9


def generate_numeric_table(row_count):
    """Return the path of a table of 28 numeric attributes without missing values."""
    return generate_table("numeric", row_count, 28, missing_fraction=0.0)


def generate_table_with_copies():
    """Return the path of the numeric table of a million rows, plus a copy of one column and a multiple of another."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def build_table():
        table = pq.read_table(generate_numeric_table(10**6))
        return table.append_column("copy", table["c010"]).append_column("double", pc.multiply(table["c020"], 2))

    return cache_table("numeric-with-copies", build_table)


def generate_enlarged_dataset(name, copy_count):
    """Return the path of `copy_count` copies of the public dataset `name`, with half of the labels hidden.

    In each copy but the first, `PERTURBED_FRACTION` of the attribute values come from a random other row.
    """
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    def build_table():
        table = pq.read_table(get_dataset_path(name))
        rng = np.random.default_rng(0)
        source_rows = np.tile(np.arange(table.num_rows), copy_count)
        columns = {"class": table["class"].take(pa.array(source_rows, mask=rng.random(len(source_rows)) < 0.5))}
        for column_name in table.drop_columns("class").column_names:
            is_perturbed = rng.random(len(source_rows)) < PERTURBED_FRACTION
            is_perturbed[: table.num_rows] = False
            random_rows = rng.integers(table.num_rows, size=len(source_rows))
            columns[column_name] = table[column_name].take(np.where(is_perturbed, random_rows, source_rows))
        return pa.table(columns)

    return cache_table(f"{name}-times-{copy_count}", build_table)


class Case(NamedTuple):
    """A table and the flags of `reduce`. `allows_full_pass` is false if counting all its pairs takes too long."""

    generate_table: Callable[[], Path]
    flags: tuple[str, ...] = ()
    allows_full_pass: bool = True


CASES = {
    "numeric-1m": Case(lambda: generate_numeric_table(10**6)),
    "numeric-1m-copies": Case(generate_table_with_copies),
    "numeric-10m": Case(lambda: generate_numeric_table(10**7), allows_full_pass=False),
    "mixed-1m": Case(lambda: generate_table("mixed", 10**6, 40)),
    "mixed-10m": Case(lambda: generate_table("mixed", 10**7, 40), ("--memory", "1g")),
    "mixed-10m-widar": Case(lambda: generate_table("mixed", 10**7, 40), ("--memory", "1g", "--method", "widar")),
    "categorical-1m": Case(lambda: generate_table("categorical", 10**6, 40)),
    "kdd99": Case(lambda: get_dataset_path("kdd99-10pct")),
    "kdd99-enlarged": Case(lambda: generate_enlarged_dataset("kdd99-10pct", 4)),
    "diabetes-enlarged": Case(lambda: generate_enlarged_dataset("diabetes-130", 10)),
}


def read_written_bytes():
    """Return the number of bytes that this process and its finished children have written. This needs Linux."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])


def measure_reduce(checkout, arguments):
    """Run `reduce` with `arguments` in `checkout`. Return its result and timings, plus `written_gb`."""
    initial_bytes = read_written_bytes()
    run = run_in_checkout(checkout, "reduce", *arguments)
    return run | {"written_gb": (read_written_bytes() - initial_bytes) / BYTES_PER_GIGABYTE}


def verify_exactly(arguments, run):
    """Return whether `verify --search exact` accepts the reduct of `run`, which `reduce` found with `arguments`."""
    flags = ["--attributes", ",".join(run["reduct"]), "--search", "exact"]
    return run_in_checkout(PROJECT_ROOT, "verify", *arguments, *flags)["is_reduct"]


def compare_proofs(case_names=tuple(CASES), repeat_count=1, should_verify=False, includes_release=True):
    """Yield a record for each of `case_names`, with the fastest of `repeat_count` runs of each checkout."""
    release_checkout = prepare_release_checkout()
    for checkout in [PROJECT_ROOT, release_checkout][: 1 + includes_release]:  # Compile the kernels first.
        run_in_checkout(checkout, "reduce", EXAMPLE_PATH, "--label", "class", "--id", "id", "--search", "guided")
    for name in case_names:
        case = CASES[name]
        arguments = [case.generate_table(), "--label", "class", *case.flags]
        current_runs = []
        release_runs = []
        for _ in range(repeat_count):
            current_runs.append(measure_reduce(PROJECT_ROOT, arguments))
            if includes_release and case.allows_full_pass:
                release_runs.append(measure_reduce(release_checkout, arguments))
        current = min(current_runs, key=lambda run: run["wall_seconds"])
        release = min(release_runs, key=lambda run: run["wall_seconds"], default={})
        yield {
            "case": name,
            "release s": release.get("wall_seconds"),
            "current s": current["wall_seconds"],
            "speedup": release["wall_seconds"] / current["wall_seconds"] if release else None,
            "CPU speedup": release["cpu_seconds"] / current["cpu_seconds"] if release else None,
            "release GB written": release.get("written_gb"),
            "current GB written": current["written_gb"],
            "current peak GB": current["peak_gb"],
            "reduct": len(current["reduct"]),
            "pairs": "estimated" if "pairs" in current["estimated"] else "exact",
            "verified": verify_exactly(arguments, current) if should_verify and case.allows_full_pass else None,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "case_names", nargs="*", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES)
    )
    parser.add_argument("--repeat", dest="repeat_count", type=int, default=1)
    parser.add_argument("--verify", dest="should_verify", action="store_true", help="confirm each reduct exactly")
    parser.add_argument("--current-only", dest="includes_release", action="store_false")
    print_markdown_tables(compare_proofs(**vars(parser.parse_args())))

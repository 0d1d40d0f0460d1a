"""Measure `reduce` on public, large and worst-case tables, and check the estimates of `--dry-run`."""

from common import (
    PROJECT_ROOT,
    format_shape,
    generate_duplicated_table,
    generate_sparse_table,
    generate_table,
    get_dataset_path,
    list_dataset_paths,
    run_reduce,
    run_sparkred,
    summarize_run,
)
from release import prepare_release_checkout, run_in_checkout


def measure_public_datasets():
    """Time `reduce` with its defaults on each public dataset, and confirm each reduct with `verify`."""
    for path in list_dataset_paths():
        run = run_reduce(path)
        verification = run_sparkred("verify", path, "--label", "class", "--attributes", ",".join(run["reduct"]))
        yield {
            "table": path.stem,
            "rows": run["rows"],
            "reduct": f"{len(run['reduct'])} of {len(run['attributes'])}",
            **summarize_run(run),
            "verified": verification["is_reduct"],
        }


def _compare_with_release(title, table_path, *flags):
    """Time WIDAR on `table_path` in this checkout and in the last release. Guided searches may find other reducts."""
    release_checkout = prepare_release_checkout()
    arguments = ["reduce", table_path, "--label", "class", "--method", "widar", *flags]
    run = run_in_checkout(PROJECT_ROOT, *arguments)
    dry_run = run_in_checkout(PROJECT_ROOT, *arguments, "--dry-run")
    release_run = run_in_checkout(release_checkout, *arguments)
    return {
        "table": title,
        "release s": release_run["wall_seconds"],
        "current s": run["wall_seconds"],
        "current CPU s": run["cpu_seconds"],
        "estimated s": dry_run["estimated_seconds"],
        "peak GB": run["peak_gb"],
        "columns (release, current)": f"{len(release_run['reduct'])}, {len(run['reduct'])}",
    }


def measure_large_tables():
    """Time full-coverage reducts of tables that span many shards at `--memory 1g`."""
    for row_count in (10**7, 3 * 10**7):
        path = generate_table("mixed", row_count, 40)
        yield _compare_with_release(f"mixed {format_shape(row_count, 40)}", path, "--memory", "1g")


def measure_worst_case_tables():
    """Time full-coverage reducts of tables with many duplicates, sparse values or missing values."""
    paths_by_title = {
        "200 numeric rows repeated to 300k": generate_duplicated_table(200, 300_000),
        "200 numeric rows repeated to 5M": generate_duplicated_table(200, 5_000_000),
        "0/1, 10k x 2,000, 0.3% ones": generate_sparse_table(10_000, 2000, 0.003),
        "the same, 1% missing": generate_sparse_table(10_000, 2000, 0.003, missing_fraction=0.01),
        "mixed 300k x 40, 40% missing": generate_table("mixed", 300_000, 40, missing_fraction=0.4),
    }
    for title, path in paths_by_title.items():
        yield _compare_with_release(title, path)


def _generate_estimate_cases():
    """Yield the command, table title, table path and flags of each run whose estimate is checked."""
    neighborhood_flags = ["--method", "neighborhood"]

    def describe_generated(table_type, row_count, column_count, seed, missing_fraction=0.05):
        title = f"{table_type} {row_count:,} x {column_count:,}, {missing_fraction:.0%} missing"
        return title, generate_table(table_type, row_count, column_count, missing_fraction, seed=seed)

    def describe_sparse(row_count, column_count, density, missing_fraction=0):
        title = f"0/1, {row_count:,} x {column_count:,}, {density:.1%} ones, {missing_fraction:.0%} missing"
        return title, generate_sparse_table(row_count, column_count, density, missing_fraction)

    def describe_duplicated(distinct_count, row_count):
        title = f"{distinct_count:,} rows repeated to {row_count:,}"
        return title, generate_duplicated_table(distinct_count, row_count)

    yield "reduce", *describe_generated("numeric", 150_000, 24, seed=1), []
    yield "reduce", *describe_generated("categorical", 5_000_000, 25, seed=1), ["--memory", "256m"]
    yield "reduce", *describe_generated("mixed", 500_000, 50, seed=1, missing_fraction=0.4), []
    yield "reduce", *describe_generated("categorical", 600_000, 40, seed=1, missing_fraction=0.4), []
    yield "reduce", *describe_duplicated(3000, 2_000_000), []
    yield "reduce", *describe_sparse(20_000, 1000, 0.01), []
    yield "reduce", *describe_generated("numeric", 5000, 4000, seed=1), []
    yield "reduce", *describe_generated("mixed", 250_000, 20, seed=1), [*neighborhood_flags, "--precision", 0.1]
    yield "reduce", "kdd99-10pct", get_dataset_path("kdd99-10pct"), neighborhood_flags
    yield "reduce", "diabetes-130", get_dataset_path("diabetes-130"), ["--method", "semi-p"]
    yield "select", *describe_generated("mixed", 1_500_000, 60, seed=1, missing_fraction=0.4), ["--top", 30]
    yield "select", *describe_duplicated(3000, 2_000_000), []
    yield "select", *describe_sparse(20_000, 1000, 0.01), ["--top", 40]
    yield "select", *describe_generated("numeric", 5000, 4000, seed=1), []
    yield "select", *describe_generated("numeric", 5000, 4000, seed=1), ["--top", 30]
    yield "select", "diabetes-130", get_dataset_path("diabetes-130"), ["--top", 40]
    yield "reduce", *describe_sparse(6000, 1500, 0.005, missing_fraction=0.03), []
    yield "reduce", *describe_sparse(120_000, 900, 0.01), []
    yield "reduce", *describe_sparse(15_000, 400, 0.02, missing_fraction=0.1), []
    yield "reduce", *describe_duplicated(40_000, 1_500_000), []
    yield "reduce", *describe_generated("numeric", 60_000, 50, seed=2, missing_fraction=0.4), []
    yield "reduce", *describe_generated("mixed", 800_000, 70, seed=2, missing_fraction=0.4), []
    yield "reduce", *describe_generated("mixed", 4_000_000, 30, seed=2), ["--memory", "512m"]
    yield "reduce", *describe_generated("numeric", 120_000, 12, seed=2), neighborhood_flags
    yield "select", *describe_sparse(40_000, 600, 0.02), ["--top", 50]
    yield "select", *describe_generated("mixed", 20_000, 1500, seed=2, missing_fraction=0.4), ["--top", 20]
    yield "select", *describe_duplicated(40_000, 1_500_000), ["--top", 20]


def check_dry_run_estimates():
    """Compare the time that `--dry-run` estimates with the CPU time of the run, both for one thread.

    The cases cover `reduce` and `select`, including sparse tables, duplicated rows and 40% missing values.
    """
    for command, title, path, flags in _generate_estimate_cases():
        arguments = [command, path, "--label", "class", "--threads", 1, *flags]
        cpu_seconds = run_sparkred(*arguments)["cpu_seconds"]
        estimated_seconds = run_sparkred(*arguments, "--dry-run")["estimated_seconds"]
        yield {
            "run": " ".join(map(str, [command, *flags])),
            "table": title,
            "CPU s": cpu_seconds,
            "estimated s": estimated_seconds,
            "ratio": estimated_seconds / cpu_seconds,
        }


def measure_scaling():
    """Time guided search at full coverage and at 0.999, as the number of rows or columns grows."""
    shapes = [(row_count, 40) for row_count in (30_000, 100_000, 300_000, 1_000_000, 3_000_000)]
    shapes += [(100_000, column_count) for column_count in (80, 160, 320)]
    for row_count, column_count in shapes:
        path = generate_table("mixed", row_count, column_count)
        full_run = run_reduce(path, "--search", "guided", "--coverage", 1)
        approximate_run = run_reduce(path, "--search", "guided", "--coverage", 0.999)
        dry_run = run_reduce(path, "--search", "guided", "--dry-run")
        yield {
            "mixed table": format_shape(row_count, column_count),
            "full coverage: search s": full_run["seconds"]["search"],
            "full coverage: total s": full_run["seconds"]["total"],
            "estimated s": dry_run["estimated_seconds"],
            "coverage 0.999: total s": approximate_run["seconds"]["total"],
        }


def compare_informed_with_widar():
    """Measure the time that the default method adds to `--method widar`, on the public and five generated tables."""
    paths_by_title = {path.stem: path for path in list_dataset_paths()}
    for table_type, row_count, column_count in [
        ("categorical", 10**6, 40),
        ("mixed", 10**5, 40),
        ("numeric", 10**5, 30),
        ("mixed", 10**6, 40),
        ("mixed", 200, 10_000),
    ]:
        title = f"{table_type} {format_shape(row_count, column_count)}"
        paths_by_title[title] = generate_table(table_type, row_count, column_count)
    for title, path in paths_by_title.items():
        informed_run = run_reduce(path, "--method", "informed", repeat_count=3)
        widar_run = run_reduce(path, "--method", "widar", repeat_count=3)
        yield {
            "table": title,
            "informed s": informed_run["wall_seconds"],
            "widar s": widar_run["wall_seconds"],
            "overhead s": informed_run["wall_seconds"] - widar_run["wall_seconds"],
            "overhead CPU s": informed_run["cpu_seconds"] - widar_run["cpu_seconds"],
            "columns": f"{len(informed_run['reduct'])}, {len(widar_run['reduct'])}",
        }

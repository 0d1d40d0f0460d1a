"""Run benchmarks, and print the measurements that the manual quotes as Markdown tables.

Usage: python benchmarks/run.py [NAME ...]

Without a name, all benchmarks run, which takes several hours on two cores and 25 GB of disk. generate_table.py
generates the synthetic tables, and baselines/ has two reference programs.

Short runs are the median of three, except under `real`, `growth` and `interfaces`. All others are single runs.
"""

import importlib
import sys

from common import PROJECT_ROOT, run_reduce

# Each function returns or yields records: dicts from column heading to value.
BENCHMARK_FUNCTIONS = {
    "yardsticks": "exact.compare_with_baselines",
    "peer": "exact.compare_with_scikit_rough",
    "release": "release.compare_commands",
    "proof": "proof.compare_proofs",
    "real": "scale.measure_public_datasets",
    "buckets": "scale.measure_large_tables",
    "awkward": "scale.measure_worst_case_tables",
    "default": "scale.compare_informed_with_widar",
    "growth": "scale.measure_scaling",
    "forecasts": "scale.check_dry_run_estimates",
    "neighbourhoods": "rough_sets.measure_neighborhood_method",
    "classes": "rough_sets.compare_class_counts",
    "reducts": "rough_sets.measure_reduct_enumeration",
    "enumeration": "enumeration.compare_with_hpivalid",
    "smallest": "enumeration.measure_smallest_reducts",
    "costs": "costs.compare_with_optimum",
    "discretize": "rough_sets.measure_discretization",
    "updates": "updates.measure_updates",
    "snapshots": "updates.measure_snapshots",
    "small-update": "release.compare_small_update",
    "s3-update": "storage.measure_update_downloads",
    "nights": "nightly.measure_write_amplification",
    "incidents": "incidents.resolve_incidents",
    "drift": "incidents.count_drift_alerts",
    "crashes": "crashes.check_crash_safety",
    "migration": "crashes.check_migration_crash_safety",
    "cluster-buckets": "cluster.measure_shared_directory",
    "cluster-release": "cluster.measure_last_release",
    "cluster-isolated": "cluster.compare_without_shared_disk",
    "workers": "cluster.compare_worker_counts",
    "interfaces": "interfaces.compare_interfaces",
    "first-run": "release.compare_first_run",
    "submits": "cluster.measure_packed_environment",
    "s3": "storage.measure_reduce_downloads",
    "hdfs": "storage.check_hdfs",
    "formats": "formats.compare_readers",
    "small-files": "formats.compare_small_files",
    "read-memory": "formats.compare_read_memory",
    "select": "selection_speed.compare_with_mrmr",
    "wide": "selection_speed.measure_wide_tables",
    "sparse": "sparse.measure_sparse_selection",
    "accuracy": "selection.measure_classification",
    "madelon": "selection.measure_madelon",
    "small": "selection.measure_small_datasets",
    "regression": "selection.measure_regression",
    "readmission": "selection.measure_readmission",
    "noise": "selection.count_false_positives",
    "informed": "selection.measure_informed_reducts",
    "budgets": "budgets.compare_under_budgets",
    "few-labels": "few_labels.measure_reducts",
    "few-labels-noise": "few_labels.count_false_predictors",
    "drop-reasons": "drop_reasons.check_drop_reasons",
    "rules": "rule_lists.measure_rules",
    "rare-class": "rare_class.measure_rare_class",
    "paper": "paper.run_experiments",
}


def format_value(value):
    """Format `value` for a table, with thousands separators, and a float below 100 with three significant digits."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    if type(value) is int:  # isinstance would also match a bool.
        return f"{value:,}"
    return str(value)


def print_markdown_tables(records):
    """Print each of `records` as a table row as soon as it is measured. A change of keys starts a new table."""
    headings = None
    for record in records:
        if list(record) != headings:
            headings = list(record)
            print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
        print(f"| {' | '.join(map(format_value, record.values()))} |", flush=True)


def run_benchmarks(names):
    """Run the benchmarks that have these `names`, and print their tables."""
    unknown_names = set(names) - set(BENCHMARK_FUNCTIONS)
    if unknown_names:
        sys.exit(f"Unknown benchmark {min(unknown_names)!r}. Choose from: {', '.join(BENCHMARK_FUNCTIONS)}.")
    run_reduce(PROJECT_ROOT / "examples" / "widar.csv")  # Compile the kernels before anything is timed.
    for name in names:
        module_name, function_name = BENCHMARK_FUNCTIONS[name].split(".")
        print(f"\n## {name}", flush=True)
        run_benchmark = getattr(importlib.import_module(module_name), function_name)
        print_markdown_tables(run_benchmark())


if __name__ == "__main__":
    run_benchmarks(sys.argv[1:] or BENCHMARK_FUNCTIONS)

"""Time the neighborhood method, the enumeration of all reducts, and discretization."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import (
    PROJECT_ROOT,
    cache_table,
    generate_table,
    get_dataset_path,
    run_reduce,
    run_sparkred,
    summarize_run,
    write_batch,
)
from release import prepare_release_checkout, run_in_checkout

NEIGHBORHOOD_FLAGS = ("--method", "neighborhood")


def measure_neighborhood_method():
    """Time the neighborhood method against WIDAR, and then on a larger table with a state and an update."""
    flags_by_title = {
        "WIDAR": ("--method", "widar"),
        "chebyshev": NEIGHBORHOOD_FLAGS,
        "euclidean": (*NEIGHBORHOOD_FLAGS, "--metric", "euclidean"),
    }
    for unlabeled_fraction in (0, 0.5):
        path = generate_table("numeric", 20_000, 16, unlabeled_fraction=unlabeled_fraction)
        table_title = f"numeric 20k x 16, {1 - unlabeled_fraction:.0%} labeled"
        for title, flags in flags_by_title.items():
            yield {"table": table_title, "run": title, **summarize_run(run_reduce(path, *flags, repeat_count=3))}

    path = generate_table("mixed", 200_000, 30, unlabeled_fraction=0)
    table_title = "mixed 200k x 30, 100% labeled"
    run = run_reduce(path, *NEIGHBORHOOD_FLAGS, "--precision", 0.2)
    yield {"table": table_title, "run": "precision 0.2", **summarize_run(run)}
    with tempfile.TemporaryDirectory() as directory:
        state_path = Path(directory, "state")
        run = run_reduce(path, *NEIGHBORHOOD_FLAGS, "--id", "id", "--state", state_path)
        yield {"table": table_title, "run": "with --state", **summarize_run(run)}

        added_rows = pq.read_table(generate_table("mixed", 200_100, 30, unlabeled_fraction=0))[200_000:]
        deleted_ids = list(range(0, 200_000, 2000))
        run = run_sparkred("update", state_path, *write_batch(Path(directory), added_rows, deleted_ids))
        yield {"table": table_title, "run": "update: 100 added, 100 deleted", **summarize_run(run)}


def build_multiclass_table(row_count, class_count):
    """Return a mixed table in which four columns determine one of `class_count` labels in 90% of the rows."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(12, row_count))
    codes = np.digitize(values, [-1, -0.4, 0, 0.4, 1])
    grid_shape = (codes.max() + 1,) * 4
    labels = rng.integers(class_count, size=grid_shape)[tuple(codes[:4])]
    labels = np.where(rng.random(row_count) < 0.1, rng.integers(class_count, size=row_count), labels)
    columns = {f"c{index:03}": codes[index].astype(str) if index % 2 else values[index] for index in range(len(values))}
    return pa.table(columns | {"class": labels.astype(str)})


def compare_class_counts(row_count=30_000):
    """Time neighborhoods on `row_count` rows with 3 and with 300 classes, in the last release and in this checkout."""
    checkouts = {"release": prepare_release_checkout(), "current": PROJECT_ROOT}
    arguments_by_title = {
        "neighborhood": ("reduce", *NEIGHBORHOOD_FLAGS),
        "neighborhood, precision 0.2": ("reduce", *NEIGHBORHOOD_FLAGS, "--precision", 0.2),
        "semi-p": ("reduce", "--method", "semi-p"),
        "regions of 3 attributes": ("regions", "--attributes", "c000,c001,c002"),
    }
    for title, (command, *flags) in arguments_by_title.items():
        record = {"run": title}
        for class_count in (3, 300):
            build_table = partial(build_multiclass_table, row_count, class_count)
            path = cache_table(f"multiclass-{row_count}-{class_count}", build_table)
            for name, checkout in checkouts.items():
                run = run_in_checkout(checkout, command, path, "--label", "class", *flags)
                record[f"{name}, {class_count} classes s"] = run["wall_seconds"]
        yield record


def measure_reduct_enumeration():
    """Time `reducts --limit 1000` on six public datasets."""
    for name in ("zoo", "kr-vs-kp", "house-votes", "mushroom", "soybean", "letter"):
        flags = ["--categorical", "*"] if name == "letter" else []
        run = run_sparkred("reducts", get_dataset_path(name), "--label", "class", "--limit", 1000, *flags)
        yield {
            "table": name,
            "reducts": len(run["reducts"]),
            "smallest": len(run["reducts"][0]),
            "complete": run["complete"],
            "command s": run["wall_seconds"],
        }


def measure_discretization():
    """Time `discretize`, and list its cuts.

    The label depends on whether c001 and c005 exceed 0 and c003 exceeds 1. A correct run lists these three cuts to
    within 0.003, and no other.
    """
    for row_count in (100_000, 1_000_000):
        path = generate_table("mixed", row_count, 40, missing_fraction=0, unlabeled_fraction=0)
        run = run_sparkred("discretize", path, "--label", "class", repeat_count=3)
        yield {
            "table": f"mixed {row_count:,} x 40",
            "cuts": "; ".join(f"{name} at {cut:.4f}" for name, cuts in run["cuts"].items() for cut in cuts),
            "call s": run["seconds"]["total"],
            **summarize_run(run),
        }

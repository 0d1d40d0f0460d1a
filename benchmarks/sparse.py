"""Measure `select` on sparse matrices with planted columns. Each case runs in its own process."""

import json
import sys

from common import format_shape, time_command

PLANTED_COUNT = 10
DENSITY = 0.002
TOP = 20
EFFECT_SIZE = 6  # of a planted nonzero, in log-odds; a quarter of it in standard deviations of a numeric label
CASES = [
    {"values": "binary"},
    {"values": "count"},
    {"values": "real"},
    {"values": "real", "interface": "scikit-learn"},
    {"values": "real", "label": "numeric"},
    {"values": "real", "label": "half unlabeled"},
    {"values": "real", "label": "noise"},
    {"values": "real", "planted_density": 0.02, "effect_size": 1},
    {"values": "real", "column_count": 100_000},
    {"values": "real", "row_count": 100_000, "planted_density": DENSITY / 4},
]


def generate_matrix(
    values,
    label="class",
    column_count=50_000,
    row_count=20_000,
    planted_density=DENSITY,
    effect_size=EFFECT_SIZE,
    seed=0,
):
    """Return a CSR matrix of `values`, its labels, and the indices of the columns on whose nonzeros they depend."""
    import numpy as np
    from scipy import sparse

    rng = np.random.default_rng(seed)
    planted = rng.choice(column_count, PLANTED_COUNT, replace=False)
    densities = np.full(column_count, DENSITY)
    densities[planted] = planted_density
    columns = np.repeat(np.arange(column_count), rng.binomial(row_count, densities))
    rows = rng.integers(row_count, size=len(columns))
    matrix = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (row_count, column_count)).astype(float)
    effects = matrix[:, planted] @ np.resize([effect_size, -effect_size], PLANTED_COUNT) * (label != "noise")
    if values == "count":
        matrix.data += rng.poisson(0.5, matrix.nnz)
    elif values == "real":
        matrix.data *= rng.lognormal(-2, 0.5, matrix.nnz)
    if label == "numeric":
        return matrix, effects / 4 + rng.normal(size=row_count), planted
    labels = (effects + rng.logistic(size=row_count) > 0).astype(float)
    if label == "half unlabeled":
        labels[rng.random(row_count) < 0.5] = np.nan
    return matrix, labels, planted


def run_case(interface="function", **case):
    """Select `TOP` columns of the matrix of `case`, and count the planted and the other columns among them."""
    import sparkred

    matrix, labels, planted = generate_matrix(**case)
    if interface == "function":
        names = tuple(f"x{index}" for index in range(matrix.shape[1]))
        result = sparkred.select({names: matrix, "y": labels}, label="y", top=TOP, threads=1)
    else:
        from sparkred.sklearn import ReductSelector

        result = ReductSelector("select", top=TOP, threads=1).fit(matrix, labels).result_
    planted_names = {f"x{index}" for index in planted}
    significant_names = {step.attribute for step in result.steps if step.beats_chance}
    return {
        "shape": format_shape(*matrix.shape),
        "planted selected": len(planted_names.intersection(result.selected)),
        "planted significant": len(significant_names & planted_names),
        "others significant": len(significant_names - planted_names),
    }


def measure_sparse_selection():
    """Report the CPU time and peak memory of each of `CASES`, including start-up and generating the matrix."""
    for case in CASES:
        run = time_command(sys.executable, __file__, json.dumps(case))
        measurements = {"CPU s": run.pop("cpu_seconds"), "peak GB": run.pop("peak_gb")}
        del run["wall_seconds"]
        yield {"case": ", ".join(f"{name} {value}" for name, value in case.items())} | run | measurements


if __name__ == "__main__":
    print(json.dumps(run_case(**json.loads(sys.argv[1]))))

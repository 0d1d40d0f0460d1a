"""Compare the proof by sorting that one attribute dominates another with a comparison of all pairs."""

import itertools
import random

import pytest
import reference
from table_support import make_random_rows, to_arrow_table

from sparkred.api.context import open_context
from sparkred.io import dataset
from sparkred.options.commands import ReduceCommand
from sparkred.pairs import dominance
from sparkred.preprocessing import encoder


def add_distorted_copy(rows, name, rng):
    """Return `rows` with a copy of the column `name`, in which numbers are rescaled, and a few values may differ."""
    scale = rng.choice([1, -2.5])
    values = [row[name] * scale if isinstance(row[name], float) else row[name] for row in rows]
    for _ in range(rng.choice([0, 0, 1, 2])):
        values[rng.randrange(len(rows))] = rng.choice([None, rng.choice(values)])
    return [row | {"copy": value} for row, value in zip(rows, values, strict=True)]


@pytest.mark.parametrize("sort_bytes_per_row", [1, 2**29], ids=["one range", "many ranges"])
def test_verify_dominance_matches_comparison_of_all_pairs(monkeypatch, sort_bytes_per_row):
    monkeypatch.setattr(dataset, "MAX_VALUES_PER_PARTITION", 60)
    monkeypatch.setattr(encoder, "SHARDS_FRACTION", 0)
    monkeypatch.setattr(encoder, "compute_max_shard_rows", lambda *_: 12)
    monkeypatch.setattr(dominance, "SORT_BYTES_PER_ROW", sort_bytes_per_row)
    outcomes = set()
    for seed in range(16):
        rng = random.Random(seed)
        rows = make_random_rows(seed, rows=30, columns=1)
        rows = add_distorted_copy(rows, next(iter(rows[0])), rng)
        delta = rng.choice([0, 0.1, 0.4])
        radii, _ = reference.compute_radii(rows, scaling="minmax", delta=delta)
        signatures = [reference.compute_signature(*pair, radii) for pair in itertools.combinations(rows, 2)]
        command = ReduceCommand(
            data=to_arrow_table(rows), label="class", id="id", scaling="minmax", delta=delta, threads=1
        )
        with open_context(command) as context:
            table, _ = context.encode_input(command, command)
            for (attribute, name), (dominator, dominator_name) in itertools.permutations(enumerate(radii), 2):
                expected = all(dominator_name in signature for signature in signatures if name in signature)
                claims = [dominance.DominanceClaim(attribute, dominator)]
                assert dominance.verify_dominance(table, claims, table.shards[0].load_shard()) == expected, seed
                outcomes.add(expected)
    assert outcomes == {False, True}

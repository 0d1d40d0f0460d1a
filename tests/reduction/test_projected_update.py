"""Test full updates of a table that has a pool and is not encoded, with tiny pools, partitions and buckets."""

import random

import numpy as np
import pyarrow as pa
import pytest
import reference
from pairs.test_partitioning import record_calls
from reduction.test_projected_proof import force_tiny_buckets, large_pool, mixed_table, tiny_pool  # noqa: F401
from state_support import read_records
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred.pairs import projection
from sparkred.preprocessing import encoder
from sparkred.reduction.model import ReductModel
from sparkred.reduction.pair_states import get_row_id_column

EXAMPLE_COUNT = 3
BATCH_COUNT = 4
INITIAL_ROW_COUNT = 40


@pytest.fixture
def updated_models(monkeypatch):
    """Make every update a full one with a pool. Return a list that receives its final rows and its new model."""
    monkeypatch.setattr("sparkred.reduction.search.MAX_ROWS_WITHOUT_POOL", 0)
    monkeypatch.setattr(ReductModel, "_try_update_from_index", lambda *_: None)
    update_with_scan = ReductModel._update_with_scan
    results = []

    def update_and_record(self, change, options, engine):
        model, revision = update_with_scan(self, change, options, engine)
        row_id_column = get_row_id_column(change.final)
        rows_by_row_id = {row[row_id_column]: row for row in read_records(change.final)}
        results.append((rows_by_row_id, model.detach_from_engine()))
        return model, revision

    monkeypatch.setattr(ReductModel, "_update_with_scan", update_and_record)
    return results


def draw_batch(rng, rows_by_id, unused_rows):
    """Return the rows to upsert and the ids to delete, for a random mix of inserts, relabels and deletes."""
    deleted_ids = rng.sample(sorted(rows_by_id), int(len(rows_by_id) * rng.choice([0, 0.1, 0.1, 0.6])))
    relabeled_ids = rng.sample(sorted(rows_by_id.keys() - deleted_ids), rng.choice([0, 2]))
    relabeled_rows = [
        rows_by_id[row_id] | {"class": "k1" if rows_by_id[row_id]["class"] == "k0" else "k0"}
        for row_id in relabeled_ids
    ]
    inserted_count = rng.choice([0, 3, 15] if deleted_ids else [3, 15])
    return relabeled_rows + [unused_rows.pop() for _ in range(inserted_count)], deleted_ids


def check_pair_states(model, rows_by_row_id, radii):
    """Assert that `model` stores true witnesses of each selected attribute, and the true count unless estimated."""
    reduct = model.result.reduct
    witnesses = model.pair_states.read_witnesses()
    assert {witness.attribute for witness in witnesses} == set(reduct)
    for witness in witnesses:
        labeled, unlabeled = reference.list_pairs_by_type([rows_by_row_id[row] for row in witness.row_ids], radii)
        assert [signature & set(reduct) for signature in labeled + unlabeled] == [{witness.attribute}]

    signatures_by_type = reference.list_pairs_by_type(list(rows_by_row_id.values()), radii)
    expected_counts = [signatures.count(frozenset()) for signatures in signatures_by_type]
    ((names, counts),) = model.pair_states.read_pair_counts()
    assert names == reduct
    assert model.result.has_estimated_counts or counts.tolist() == expected_counts


@pytest.mark.parametrize("max_pair_count", [10**4, 4], ids=["all pairs fit", "pairs overflow"])
@pytest.mark.usefixtures("tiny_pool")
def test_guided_updates_with_pool_match_reference(updated_models, monkeypatch, tmp_path, max_pair_count):
    force_tiny_buckets(monkeypatch, bucket_rows=12)
    monkeypatch.setattr(projection, "compute_max_pair_count", lambda *_: max_pair_count)
    monkeypatch.setattr(projection.ProjectedPairCounter, "_can_fetch_remaining_pairs", lambda *_: True)
    projections = record_calls(monkeypatch, projection._Projection, "__init__")
    for seed in range(max_pair_count, max_pair_count + EXAMPLE_COUNT):
        rng = random.Random(seed)
        all_rows = make_random_rows(seed, rows=100, columns=rng.choice([5, 9]), classes=2)
        rows = all_rows[:INITIAL_ROW_COUNT]
        unused_rows = all_rows[INITIAL_ROW_COUNT:]
        options = {"method": rng.choice(["widar", "semi-d"]), "delta": rng.choice([0.05, 0.3])}
        radii, _ = reference.compute_radii(rows, **options)
        state_path = tmp_path / str(seed)
        reduct = sparkred.reduce(
            to_arrow_table(rows), label="class", id="id", search="guided", state=state_path, threads=1, **options
        ).reduct
        for _ in range(BATCH_COUNT):
            upserted_rows, deleted_ids = draw_batch(rng, {row["id"]: row for row in rows}, unused_rows)
            changed_ids = {*deleted_ids, *(row["id"] for row in upserted_rows)}
            retained_rows = [row for row in rows if row["id"] not in changed_ids]
            rows = retained_rows + upserted_rows
            batch = to_arrow_table(upserted_rows) if upserted_rows else None

            result = sparkred.update(state_path, add=batch, delete=deleted_ids, threads=1)

            reduct = reference.update_reduct(reduct, retained_rows, rows, radii, **options)
            assert result.reduct == reduct, seed
            rows_by_row_id, model = updated_models.pop()
            assert model.profile.missing_counts == {name: sum(row[name] is None for row in rows) for name in radii}
            check_pair_states(model, rows_by_row_id, radii)
            rows_by_id = {row["id"]: row for row in all_rows + rows}
            for reason in result.reasons:
                for first_id, second_id in reason.pairs:
                    signature = reference.compute_signature(rows_by_id[first_id], rows_by_id[second_id], radii)
                    assert reason.attribute in signature, seed
    assert any(other_table for _, _, other_table, _, _ in projections)


@pytest.mark.usefixtures("large_pool", "updated_models")
def test_full_update_with_pool_matches_exact_update_on_unlabeled_numeric_table(mixed_table, tmp_path):  # noqa: F811
    table = mixed_table.select(range(16, 32)).append_column("id", pa.array(np.arange(3000)))
    reducts = []
    for search in ("auto", "exact"):
        sparkred.reduce(table[:300], unlabelled=True, id="id", state=tmp_path / search)
        reducts.append(sparkred.update(tmp_path / search, add=table[300:], delete=range(50), search=search).reduct)
    assert reducts[0] == reducts[1]


@pytest.mark.parametrize(("search", "encodes_all_columns"), [("auto", False), ("exact", True)])
@pytest.mark.usefixtures("large_pool", "updated_models")
def test_full_update_encodes_all_columns_of_retained_rows_only_if_search_is_exact(
    mixed_table,  # noqa: F811
    monkeypatch,
    tmp_path,
    search,
    encodes_all_columns,
):
    table = mixed_table.append_column("id", pa.array(np.arange(3000)))
    attribute_count = len(sparkred.reduce(table[:2500], label="class", id="id", state=tmp_path).attributes)
    encodings = record_calls(monkeypatch, encoder, "_encode_shards")

    result = sparkred.update(tmp_path, add=table[2500:], delete=range(200), search=search)

    assert result.added
    widths = [len(profile.attributes) for rows, profile, _, _ in encodings if rows.row_count >= 2300]
    assert widths
    assert (attribute_count in widths) == encodes_all_columns

"""Compile or load the kernels before a search, so that the measured search time excludes compilation.

Each `_load_*` function calls kernels on empty arrays of the types that a search uses.
"""

import logging
import threading
from contextvars import copy_context
from fractions import Fraction

import numpy as np

from sparkred.engine.base import Engine
from sparkred.engine.jit import compile_in_subprocess
from sparkred.engine.local import get_usable_core_count
from sparkred.pairs.blocks import LABELED_PAIRS, PairBlocks
from sparkred.pairs.kernels.collect import append_signatures, count_undiscerned_signatures
from sparkred.pairs.kernels.traverse import traverse_blocks
from sparkred.pairs.kernels.types import PairQuery
from sparkred.pairs.region_totals import compute_region_totals
from sparkred.pairs.scan import BlockScan, ScanConfig, allocate_signature_buffer
from sparkred.pairs.signatures import SignatureChunk
from sparkred.phases import track_phase
from sparkred.preprocessing.shard import EncodedValues, Shard

logger = logging.getLogger(__name__)

COMPILE_NOTICE_DELAY_SECONDS = 3
# Compiles the kernels of a typical first run, except `traverse_blocks`.
SMALL_KERNELS_SCRIPT = (
    f"import {__name__} as warmup, sparkred; warmup._load_small_kernels(); "
    "table = {'a': list('pq' * 20), 'x': [0.5, 1, 2, 4] * 10, 'y': list('nnyy' * 10)}; "
    "sparkred.describe(table, label='y', threads=1); "
    "sparkred.select(table, label='y', threads=1)"
)


def _create_empty_scan() -> BlockScan:
    """Create a scan of no pairs, whose arrays have the same numba types as those of a real scan."""
    empty_codes = np.zeros((0, 0), np.uint8)
    # `Shard` makes the arrays read-only, which is part of their numba type.
    shard = Shard(EncodedValues(empty_codes, np.zeros((0, 0)), empty_codes), np.zeros(0, np.int32))
    empty_integers = np.zeros(0, np.int64)
    empty_mask = np.zeros(0, np.uint8)
    empty_floats = np.zeros(0)
    query = PairQuery(
        selected_slots=empty_integers,
        candidate_slots=empty_integers,
        selected_mask=empty_mask,
        candidate_mask=empty_mask,
        radius=empty_floats,
        key_counts=empty_integers,
        max_key_distance=empty_integers,
        selectivity=empty_floats,
        split_slot_count=0,
        rectangle_depth=0,
        euclidean=False,
        required_slots=empty_integers,
    )
    empty_rows = np.zeros(0, np.uint32)
    blocks = PairBlocks.from_cross_product(empty_rows, empty_rows)
    return BlockScan(shard.encoded, shard.encoded, blocks, query, ScanConfig())


def _load_count_kernel() -> None:
    bits = SignatureChunk(LABELED_PAIRS, allocate_signature_buffer(0, 0).bits).load_bits()
    count_undiscerned_signatures(bits, np.zeros(0, np.int64), np.zeros(1, np.int64))


def _load_signature_kernel() -> None:
    """Make numba compile or load `append_signatures`, by calling it on empty arrays."""
    empty_scan = _create_empty_scan()
    empty_rows = np.zeros(0, np.uint32)
    signatures = allocate_signature_buffer(0, 0)
    append_signatures(empty_scan.a_values, empty_scan.b_values, empty_rows, empty_rows, empty_scan.query, signatures)


def _load_traversal_kernel() -> None:
    _create_empty_scan().compute_slot_totals()


def _load_small_kernels() -> None:
    _load_signature_kernel()
    _load_count_kernel()
    compute_region_totals(np.zeros((0, 0, 0), np.int32), np.zeros(0, np.int32), Fraction(0))


def _load_kernels() -> None:
    _load_small_kernels()
    _load_traversal_kernel()


@track_phase("compile")
def warm_up_kernels(engine: Engine, searches_on_driver: bool = False) -> None:
    """Load the kernels on the driver and on the workers of `engine`, and log a notice if that takes long.

    On a first local run with a second core, a subprocess compiles the small kernels while this process compiles the
    large traversal kernel.

    If `searches_on_driver`, the search starts in a pool, so the driver needs all kernels. The workers then load theirs
    in their first task, which saves a job.
    """
    notice_timer = threading.Timer(
        COMPILE_NOTICE_DELAY_SECONDS, copy_context().run, [logger.info, "Compiling the kernels; later runs reuse them."]
    )
    notice_timer.start()
    try:
        _load_count_kernel()
        is_first_run = count_undiscerned_signatures.stats.cache_misses and not traverse_blocks.signatures
        if is_first_run and engine.fits_in_memory() and min(engine.parallelism, get_usable_core_count()) > 1:
            with compile_in_subprocess(SMALL_KERNELS_SCRIPT):
                _load_traversal_kernel()
        _load_signature_kernel()  # The driver needs this one even if the workers are other processes.
        if searches_on_driver:
            _load_kernels()
        else:
            engine.initialize_workers(_load_kernels, "Loading kernels")
    finally:
        notice_timer.cancel()

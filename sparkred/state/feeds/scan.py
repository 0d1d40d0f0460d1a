"""Scan some columns of a batch before it is applied."""

from collections.abc import Callable

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition

MAX_DRIVER_BYTES = 4 << 20  # the driver scans this much in less time than Spark takes to start a job


def scan_partitions[Result](function: Callable[[Partition], Result], dataset: Dataset, engine: Engine) -> list[Result]:
    """Call `function` on each non-empty partition of `dataset`, on the driver if `dataset` is small and local."""
    total_bytes = dataset.row_count * dataset.estimate_row_bytes(dataset.schema.names)
    map_tasks = engine.map_small_tasks if total_bytes <= MAX_DRIVER_BYTES else engine.map_tasks
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    return map_tasks(function, partitions, "Reading the batch")

"""An interrupted overwrite leaves one complete output, and the next run removes what it staged."""

import itertools
import signal
import tempfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fault_injection import fail_at_step, kill_at_step, kill_current_process, start_child, wait_for_exit_code
from reader_support import capture_read_error, read_table

from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError, StorageError
from sparkred.io.dataset import Dataset, InMemoryPartition
from sparkred.io.writer import write_table
from sparkred.options.commands.base import TableOutputOptions
from sparkred.storage import local
from sparkred.storage.s3 import S3Storage
from sparkred.storage.uri import Location

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

OLD_VALUES = [1, 2]
NEW_VALUES = [3, 4]


def write_values(uri, values, overwrite=True):
    """Write a table to `uri`, with one partition for each of `values`."""
    tables = [pa.table({"value": [value]}) for value in values]
    dataset = Dataset("table", tables[0].schema, [InMemoryPartition(table) for table in tables])
    with ThreadEngine(1) as engine:
        write_table(dataset, ["value"], TableOutputOptions(output=uri, overwrite=overwrite), engine)


def read_values(uri):
    return read_table(uri)["value"].to_pylist()


def list_relative_paths(uri):
    location = Location.from_uri(uri)
    files = location.storage.list_files_recursively(location.path)
    return sorted(file_info.path.removeprefix(f"{location.path}/") for file_info in files)


def disable_directory_exchange(monkeypatch):
    """Simulate a file system without an atomic directory exchange, as on NFS, macOS and Windows."""
    monkeypatch.setattr(local, "_exchange_paths", lambda *_: False)


def check_interrupted_overwrites(parent, name, interrupt, read_output=read_values):
    """Interrupt an overwrite of `parent/name` at each step, and return the values read after each attempt.

    The output must be entirely old or entirely new, and the next write must remove all staged files.
    """
    output = f"{parent}/{name}"
    write_values(output, OLD_VALUES)
    file_count = len(list_relative_paths(parent))
    outcomes = []
    # Each write is interrupted once: by a kill before it, or by an exception after it, as when a response is lost.
    first_step = 0 if interrupt is kill_at_step else 1
    for step in itertools.count(first_step, 2):
        is_interrupted = interrupt(partial(write_values, output, NEW_VALUES), output, step)
        outcomes.append(read_output(output))
        assert outcomes[-1] in (OLD_VALUES, NEW_VALUES)
        if not is_interrupted:
            break
        write_values(output, OLD_VALUES)
        assert len(list_relative_paths(parent)) == file_count
    assert outcomes[-1] == NEW_VALUES
    return outcomes


@pytest.mark.parametrize("interrupt", [fail_at_step, kill_at_step])
@pytest.mark.parametrize("name", ["output", "output.parquet"])
def test_overwrite_interrupted_at_any_step_leaves_old_or_new_output(state_uri, name, interrupt, monkeypatch):
    disable_directory_exchange(monkeypatch)
    outcomes = check_interrupted_overwrites(state_uri, name, interrupt)
    if name == "output":
        assert outcomes[0] == OLD_VALUES


def test_overwrite_killed_on_linux_disk_leaves_output_that_any_reader_reads(tmp_path):
    if not local._exchange_paths(tempfile.mkdtemp(dir=tmp_path), tempfile.mkdtemp(dir=tmp_path)):
        pytest.skip("the file system has no RENAME_EXCHANGE")
    outcomes = check_interrupted_overwrites(
        tmp_path, "output", kill_at_step, lambda path: pq.read_table(path)["value"].to_pylist()
    )
    assert outcomes[0] == OLD_VALUES


def kill_after_first_part(output, values):
    """Kill a write of `values` when `output` contains exactly one of its parts."""

    def write_until_killed():
        storage_class = type(Location.from_uri(output).storage)
        original_move = storage_class.move_path

        def move_or_kill(storage, source, target):
            if target.startswith(f"{Location.from_uri(output).path}/part-000001"):
                kill_current_process()
            original_move(storage, source, target)

        storage_class.move_path = move_or_kill
        write_values(output, values)

    assert wait_for_exit_code(start_child(write_until_killed)) == -signal.SIGKILL


def test_directory_with_parts_of_two_outputs_fails_other_readers_and_survives_second_kill(tmp_path, monkeypatch):
    disable_directory_exchange(monkeypatch)
    output = tmp_path / "output"
    write_values(output, OLD_VALUES)
    for _ in range(2):
        kill_after_first_part(output, NEW_VALUES)
        assert read_values(output) == read_values(f"{output}/part-0*.parquet") == OLD_VALUES
    assert not (output / "_SUCCESS").exists()
    with pytest.raises(pa.ArrowInvalid, match="part-write-in-progress"):
        pq.read_table(output)
    with pytest.raises(InputError, match="--overwrite"):
        write_values(output, NEW_VALUES, overwrite=False)


def test_read_fails_when_file_listed_in_journal_is_missing(tmp_path, monkeypatch):
    disable_directory_exchange(monkeypatch)
    output = tmp_path / "output"
    write_values(output, OLD_VALUES)
    old_part = min(output.glob("part-*"))
    kill_after_first_part(output, NEW_VALUES)
    old_part.unlink()
    with pytest.raises(StorageError, match=old_part.name):
        read_values(output)


def test_first_write_killed_on_s3_is_unreadable_and_retry_needs_no_overwrite(s3):
    output = "s3://bucket/first-write/output"
    kill_after_first_part(output, OLD_VALUES)
    assert "no data files" in capture_read_error(output)
    write_values(output, NEW_VALUES, overwrite=False)
    assert read_values(output) == NEW_VALUES
    assert len(list_relative_paths("s3://bucket/first-write")) == 3


def test_s3_upload_killed_leaves_no_temporary_file(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def upload_until_killed():
        with S3Storage().open_output_stream("bucket/killed-upload") as sink:
            sink.write(bytes(1 << 20))
            kill_current_process()

    assert wait_for_exit_code(start_child(upload_until_killed)) == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []

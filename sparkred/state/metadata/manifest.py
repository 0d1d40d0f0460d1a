"""Define, serialize and verify manifests, the JSON files that list the data files of each state version.

The field names of the dataclasses in this module are the JSON keys, so they are part of the state format.
"""

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.dataset import DeltaVersion
from sparkred.io.type_names import parse_data_type
from sparkred.model.summary import ModelSummary
from sparkred.options.drift import DriftThresholds
from sparkred.state.data.directory import StateDirectory
from sparkred.state.data.files import StoredFile, create_corrupt_file_error
from sparkred.state.metadata.history import HistoryEntry
from sparkred.state.metadata.schema import StateSchema

FORMAT_VERSION = 3
MANIFEST_DIRECTORY = "manifests"

# Contains the highest version that is known to be committed. Without it, the loss of that manifest is undetectable.
LATEST_VERSION_FILE = "LATEST"

# A vacuum overwrites an expired manifest with this. Deleting it would let a slow writer commit its version again.
EXPIRED_MANIFEST = json.dumps({"format": 1, "expired": True}).encode()


@dataclass(frozen=True)
class Segment:
    """A data file of table rows, sorted by row id. The row id ranges of a version's segments do not overlap.

    Attributes:
        file: The Parquet file.
        first_row: An inclusive lower bound of the row ids.
        last_row: An inclusive upper bound of the row ids.
        live: The number of rows that have no tombstone.
    """

    file: StoredFile
    first_row: int
    last_row: int
    live: int

    @property
    def deleted_count(self) -> int:
        """The number of rows that are deleted, but still in the file."""
        return self.file.rows - self.live


@dataclass(frozen=True)
class PairStateFiles:
    """One pair state: a table that a model stores so that it can be updated incrementally.

    Attributes:
        schema: The table's schema.
        files: One Parquet file for each partition.
    """

    schema: pa.Schema
    files: list[StoredFile]


@dataclass(frozen=True)
class PositionFile:
    """A data file that has, for some ids, the change feed position of the last change.

    Attributes:
        file: The Parquet file.
        upper_bounds: The largest encoded position in each order column that has one.
        non_null_columns: The order columns that have a position in every row.
    """

    file: StoredFile
    upper_bounds: dict[str, bytes]
    non_null_columns: list[str]


@dataclass(frozen=True)
class VersionData:
    """The table and the model of a version. A rollback restores all of this, and nothing else.

    Attributes:
        shape: The stored columns, and how batches are read.
        segments: The files of rows, in the order of their row ids.
        tombstones: The files that list the ids of the deleted rows in `segments`.
        pair_states: The model's tables, by name.
        summary: The model's options and result. It is None only before the first version is committed.
        delta_version: The last version of a Delta table from which the rows were read.
        positions: The files of change feed positions, oldest first.
        drift_thresholds: The thresholds that the user has set, by `COLUMN` or `COLUMN:KIND`.
    """

    shape: StateSchema
    segments: list[Segment]
    tombstones: list[StoredFile] = field(default_factory=list)
    pair_states: dict[str, PairStateFiles] = field(default_factory=dict)
    summary: ModelSummary | None = None
    delta_version: DeltaVersion | None = None
    positions: list[PositionFile] = field(default_factory=list)
    drift_thresholds: DriftThresholds = field(default_factory=dict)

    @property
    def source_version(self) -> int | None:
        """The version number of the Delta table that the state follows, if any."""
        return self.delta_version.version if self.delta_version else None

    @property
    def row_count(self) -> int:
        """The number of rows that are not deleted."""
        return sum(segment.live for segment in self.segments)

    @property
    def files(self) -> list[StoredFile]:
        """All segment, index, tombstone, pair state and position files."""
        segment_files = [segment.file for segment in self.segments]
        index_files = [file.index for file in segment_files if file.index]
        pair_state_files = [file for pair_state in self.pair_states.values() for file in pair_state.files]
        position_files = [position_file.file for position_file in self.positions]
        return [*segment_files, *index_files, *self.tombstones, *pair_state_files, *position_files]


@dataclass(frozen=True)
class Manifest:
    """The content of one version, and the history up to that version.

    Attributes:
        content: The table and the model. In the JSON file, its fields are at the top level.
        next_row: The row id for the next row that is added.
        recent: The newest history entries. The last one is this version's.
        archive: The file with the history entries before `recent`.
        oldest: The oldest version that has not expired.
        purged: The new file of each segment that a vacuum rewrote without deleted rows, keyed by the path that
            earlier manifests list.
        erased: The ISO 8601 time at which a vacuum last rewrote every segment that had rows to erase.
    """

    content: VersionData
    next_row: int
    recent: list[HistoryEntry] = field(default_factory=list)
    archive: StoredFile | None = None
    oldest: int = 1
    purged: dict[str, StoredFile] = field(default_factory=dict)
    erased: str | None = None

    @property
    def version(self) -> int:
        """The version number, or 0 before the first commit."""
        return self.recent[-1].version if self.recent else 0

    @property
    def files(self) -> list[StoredFile]:
        """The files of `content`, and the history archive."""
        return self.content.files + ([self.archive] if self.archive else [])

    def to_json_bytes(self) -> bytes:
        """Serialize the manifest, with the format version and a checksum."""
        manifest_fields = msgspec.to_builtins(self, enc_hook=_encode_arrow_type)
        content_fields = manifest_fields.pop("content")
        fields = {"format": FORMAT_VERSION, "version": self.version, **content_fields, **manifest_fields}
        return _dump_compact_json({**fields, "crc32": _compute_checksum(fields)})

    @classmethod
    def read_version(cls, directory: StateDirectory, version: int) -> Self:
        """Read the manifest of `version` from `directory`.

        Raises:
            CorruptFileError: The manifest is missing, corrupt or expired.
            InputError: The manifest has a newer format than this release reads.
        """
        fields = _read_verified_fields(directory, version)
        # `Manifest` and `VersionData` each take their own keys from the flat object, and ignore the others.
        return msgspec.convert(fields | {"content": fields}, cls, dec_hook=_decode_arrow_type)


def get_manifest_path(version: int) -> str:
    """Return the path of the manifest of `version`. Zero padding makes the paths sort by version."""
    return f"{MANIFEST_DIRECTORY}/{version:08}.json"


def _encode_arrow_type(value: pa.DataType | pa.Schema) -> str:
    """Encode a schema as base64 of its Arrow IPC form, and a data type as its name."""
    if isinstance(value, pa.Schema):
        return base64.b64encode(value.serialize()).decode()
    return str(value)


def _decode_arrow_type(target_class: type, text: str) -> pa.DataType | pa.Schema:
    """Decode the `text` from `_encode_arrow_type` as an instance of `target_class`."""
    if target_class is pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
    return parse_data_type(text)


def _dump_compact_json(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _compute_checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(_dump_compact_json(fields))


def _read_verified_fields(directory: StateDirectory, version: int) -> dict[str, Any]:
    """Read the JSON object of the manifest of `version`, and verify its format, checksum and version number."""
    path = get_manifest_path(version)
    try:
        fields = dict(json.loads(directory.read_bytes(path).to_pybytes()))
        format_version = int(fields["format"])
    except FileNotFoundError as error:
        raise create_corrupt_file_error(directory, path, "is missing") from error
    except (ValueError, TypeError, KeyError) as error:
        raise create_corrupt_file_error(directory, path, "is not a valid manifest") from error
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"{directory.get_file_uri(path)} is in state format {format_version}, but this release of sparkred reads "
            f"formats up to {FORMAT_VERSION}. Upgrade sparkred."
        )
    if fields.get("expired"):
        raise create_corrupt_file_error(directory, path, "has been emptied by a vacuum")
    stored_checksum = fields.pop("crc32", None)
    if stored_checksum != _compute_checksum(fields):
        raise create_corrupt_file_error(directory, path, "does not match its checksum")
    if fields["version"] != version:
        raise create_corrupt_file_error(directory, path, f"is a copy of the manifest of version {fields['version']}")
    return fields

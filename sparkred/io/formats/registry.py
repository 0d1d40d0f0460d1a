"""The file formats that sparkred reads. To add one, write its split planner and list it in `INPUT_FORMATS`."""

import pkgutil
import re
from dataclasses import dataclass
from typing import Any

from sparkred.io.files import InputFile
from sparkred.options.read import ReadOptions, resolve_encoding

SNIFF_BYTES = 64 << 10


@dataclass(frozen=True)
class InputFormat:
    """How the files of one format are recognized and read.

    Attributes:
        names: The values of `--format` that select it. Each is also a file suffix.
        planner_path: The split planner, as `module:function` relative to `sparkred.io`. It is imported on first use.
        is_text: Whether the values are text whose types must be inferred. If not, the format is columnar, and the
            planner returns a `ColumnarFilePlan`.
        option_names: The read options that apply to it, besides those that apply to every table.
        extra_suffixes: Further file suffixes.
        magic_pattern: A regular expression that matches the first bytes of a file.
    """

    names: tuple[str, ...]
    planner_path: str
    is_text: bool
    option_names: frozenset[str] = frozenset()
    extra_suffixes: tuple[str, ...] = ()
    magic_pattern: bytes | None = None

    def plan_splits(self, file: InputFile, *arguments: Any) -> Any:
        """Call the planner, which reads just enough of `file` to find its columns and divide its rows among tasks."""
        planner = pkgutil.resolve_name(f"sparkred.io.{self.planner_path}")
        return planner(file, *arguments)


VALUE_FORMAT_OPTIONS = frozenset({"decimal", "thousands", "date_format"})
HEADER_OPTIONS = frozenset({"header", "no_header", "header_rows", "skip_rows"})
# Requires a NUL byte, because a text file may begin with the same letters as a binary format.
BINARY_CONTENT_PATTERN = rb"(?=(?s:.*)\x00)"

CSV_FORMAT = InputFormat(
    names=("csv", "tsv"),
    planner_path="text.csv_reader:plan_csv_splits",
    is_text=True,
    option_names=HEADER_OPTIONS | VALUE_FORMAT_OPTIONS | {"delimiter", "quote", "encoding"},
)
PARQUET_FORMAT = InputFormat(
    names=("parquet",),
    planner_path="formats.parquet:plan_parquet_splits",
    is_text=False,
    extra_suffixes=("pq",),
    magic_pattern=BINARY_CONTENT_PATTERN + b"PAR1",
)
ORC_FORMAT = InputFormat(
    names=("orc",),
    planner_path="formats.orc:plan_orc_splits",
    is_text=False,
    magic_pattern=BINARY_CONTENT_PATTERN + b"ORC",
)
ARROW_FORMAT = InputFormat(
    names=("arrow",),
    planner_path="formats.columnar:plan_arrow_splits",
    is_text=False,
    extra_suffixes=("feather", "arrows", "ipc"),
    magic_pattern=BINARY_CONTENT_PATTERN + rb"(ARROW1|\xff{4})",
)
JSON_FORMAT = InputFormat(
    names=("jsonl", "json"),
    planner_path="text.jsonl:plan_json_splits",
    is_text=True,
    option_names=VALUE_FORMAT_OPTIONS | {"encoding", "skip_rows"},
    extra_suffixes=("ndjson",),
    magic_pattern=rb'\s*\{"',
)
EXCEL_FORMAT = InputFormat(
    names=("xlsx",),
    planner_path="text.excel:plan_excel_splits",
    is_text=True,
    option_names=HEADER_OPTIONS | VALUE_FORMAT_OPTIONS | {"sheet"},
    extra_suffixes=("xlsm", "xlsb", "xls", "ods"),
    magic_pattern=BINARY_CONTENT_PATTERN + b"PK\x03\x04",
)
ARFF_FORMAT = InputFormat(
    names=("arff", "keel"),
    planner_path="text.arff:plan_arff_splits",
    is_text=True,
    option_names=frozenset({"encoding"}),
    magic_pattern=rb"(?i)(\s|%.*+)*+@(relation|attribute)",
)
INPUT_FORMATS = (CSV_FORMAT, PARQUET_FORMAT, ORC_FORMAT, ARROW_FORMAT, JSON_FORMAT, EXCEL_FORMAT, ARFF_FORMAT)
FORMAT_BY_SUFFIX = {
    suffix: input_format
    for input_format in INPUT_FORMATS
    for suffix in (*input_format.names, *input_format.extra_suffixes)
}
FORMAT_NAMES_TEXT = ", ".join(name for input_format in INPUT_FORMATS for name in input_format.names)


def detect_format(file: InputFile, options: ReadOptions) -> InputFormat:
    """Detect the format of `file` from its suffix, or from its first bytes if the suffix is unknown, as .dat is.

    Text formats are matched after decoding with `options.encoding`. The fallback is CSV.
    """
    if file.suffix in FORMAT_BY_SUFFIX:
        return FORMAT_BY_SUFFIX[file.suffix]
    with file.translate_read_errors(), file.open_decompressed() as stream:
        raw_head = stream.read(SNIFF_BYTES)
    utf8_head = raw_head.decode(resolve_encoding(raw_head, options.encoding), "replace").encode(errors="replace")
    for input_format in INPUT_FORMATS:
        head = utf8_head if input_format.is_text else raw_head
        if input_format.magic_pattern and re.match(input_format.magic_pattern, head):
            return input_format
    return CSV_FORMAT

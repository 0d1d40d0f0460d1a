"""Find the columns that a batch has and its state has never seen, and open their values for --merge-schema."""

from collections.abc import Sequence
from dataclasses import replace

from sparkred.engine.base import Engine
from sparkred.io.column_names import match_globs, normalize_name
from sparkred.io.reader import open_with_spec
from sparkred.io.types import get_canonical_type
from sparkred.state.feeds.change_feed import is_connector_column
from sparkred.state.merge.batch import BatchInput
from sparkred.state.metadata.manifest import VersionData


def find_new_columns(add_input: BatchInput, version_data: VersionData, added_names: Sequence[str]) -> list[str]:
    """Return the columns of `add_input` that the state has neither stored nor left out, and that could be attributes.

    This excludes the `added_names` of --add-columns, the metadata of a feed, nested and binary columns, and columns
    that a stored --ignore glob matches.
    """
    dataset = add_input.dataset
    ignore_patterns = version_data.summary.options.get("ignore", ()) if version_data.summary else ()
    excluded_names = [
        *version_data.shape.known_columns,
        *added_names,
        *match_globs(ignore_patterns, dataset.schema.names),
        *dataset.excluded_columns,
        *(name for spec in (add_input.feed, add_input.soft_delete_spec) if spec for name in spec.columns),
    ]
    normalized_names = set(map(normalize_name, excluded_names))
    return sorted(
        column.name
        for column in dataset.schema
        if normalize_name(column.name) not in normalized_names
        and column.name != dataset.row_name_column
        and not is_connector_column(column.name)
        and get_canonical_type(column.type) is not None
    )


def open_new_columns(
    add_input: BatchInput, new_names: Sequence[str], id_names: Sequence[str], is_snapshot: bool, engine: Engine
) -> BatchInput:
    """Return a table for --add-columns, with the stored columns `id_names` and the `new_names` of `add_input`.

    It has every row of a followed Delta table or a plain snapshot. Any other input does not have one row for each id of
    the table, so the result is empty, and only the rows that `add_input` writes get values.
    """
    dataset = add_input.dataset
    if add_input.open_followed_table:
        dataset = open_with_spec(add_input.open_followed_table(), add_input.read_spec, engine)
    elif add_input.feed or not is_snapshot:
        dataset = replace(dataset, partitions=[])
    input_id_names = filter(None, (add_input.find_input_column(name, id_names) for name in id_names))
    schema = dataset.project_schema([*input_id_names, *new_names])
    units = {name: unit for name, unit in dataset.units.items() if name in new_names}
    return BatchInput(replace(dataset, schema=schema, units=units), add_input.read_spec)

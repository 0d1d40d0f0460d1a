"""Record in a rule list the part of its fitted schema that scoring needs, and restore that schema."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.categories import compute_category_keys
from sparkred.conformance.schema import FittedColumn
from sparkred.engine.base import Engine
from sparkred.induction.prediction import from_rule_values, to_rule_values
from sparkred.io.dataset import Dataset
from sparkred.io.type_names import parse_data_type
from sparkred.io.types import STRING
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.value_lookup import find_distinct_values
from sparkred.results.domains import ColumnDomain
from sparkred.results.rules import RulesResult, RuleValue

MAX_STORED_CATEGORIES = 1000
MAX_STORED_CATEGORY_BYTES = 64_000  # of one column
EXCLUSION_REASON_NOT_IN_ATTRIBUTES = "not in --attributes"  # states store this text in `left_out`


def _list_tested_values(result: RulesResult, column_name: str) -> list[RuleValue]:
    """Return the distinct categories that the conditions of `result` on `column_name` name."""
    conditions = [condition for rule in result.rules for condition in rule.conditions]
    value_lists = [condition.values or () for condition in conditions if condition.attribute == column_name]
    return list(dict.fromkeys(value for values in value_lists for value in values))


def _describe_categories(categories: pa.Array, tested_values: Sequence[RuleValue]) -> ColumnDomain:
    """Return a domain with all `categories` if they are few, or else with those that resemble `tested_values`."""
    if len(categories) <= MAX_STORED_CATEGORIES and categories.nbytes <= MAX_STORED_CATEGORY_BYTES:
        return ColumnDomain(to_rule_values(categories))
    tested_keys = compute_category_keys(from_rule_values(tested_values, categories.type))
    similar_categories = categories.filter(pc.is_in(compute_category_keys(categories), tested_keys))
    return ColumnDomain(to_rule_values(similar_categories), complete=False)


def attach_domains(
    result: RulesResult, dataset: Dataset, profile: Profile, previous_result: RulesResult | None
) -> RulesResult:
    """Return `result`, which was learned from `dataset` with `profile`, with its `domains`.

    A state stores float32 as float64, so after a refit only `previous_result` knows which columns were float32.
    """
    previous_domains = previous_result.domains if previous_result else {}
    domains = {}
    for name in result.chosen:
        domain = ColumnDomain()
        if name in profile.categories:
            domain = _describe_categories(profile.categories[name], _list_tested_values(result, name))
        was_float32 = name in previous_domains and previous_domains[name].float32
        domains[name] = replace(domain, float32=was_float32 or dataset.schema.field(name).type == pa.float32())
    return replace(result, domains=domains)


def erase_domain_values(result: RulesResult, live_rows: Dataset, engine: Engine) -> RulesResult:
    """Return `result` with domains only for the tested columns, and only with the categories in `live_rows`."""
    domains = {name: result.domains[name] for name in result.chosen if name in result.domains}
    categorical_names = [name for name, domain in domains.items() if domain.categories]
    for name, values in find_distinct_values(live_rows, categorical_names, engine).items():
        live_values = set(to_rule_values(values))
        live_categories = [value for value in domains[name].categories or () if value in live_values]
        domains[name] = replace(domains[name], categories=live_categories)
    return replace(result, domains=domains)


def get_fitted_schema(result: RulesResult) -> dict[str, FittedColumn]:
    """Return the fitted schema of the columns that the rules of `result` test.

    A result of release 0.2.0 has no domains, so only the categories that its rules name are known.
    """
    schema = {}
    for name in result.chosen:
        data_type = parse_data_type(result.types[name])
        domain = result.domains.get(name)
        if domain is None:
            categories = _list_tested_values(result, name) if data_type == STRING else None
        else:
            categories = domain.categories
        schema[name] = FittedColumn(
            data_type,
            from_text=result.from_text,
            unit=result.units.get(name),
            categories=None if categories is None else from_rule_values(categories, data_type),
            has_all_categories=domain is not None and domain.complete,
            is_float32=None if domain is None else domain.float32,
        )
    return schema


def list_format_columns(result: RulesResult) -> list[str]:
    """Return the columns that the rules of `result` do not test, but that can show the number and date formats."""
    numeric_names = [attribute.name for attribute in result.attributes if attribute.type == "numeric"]
    other_names = [name for name, reason in result.left_out.items() if reason == EXCLUSION_REASON_NOT_IN_ATTRIBUTES]
    tested_names = set(result.chosen)
    return [name for name in [*numeric_names, *other_names] if name not in tested_names]

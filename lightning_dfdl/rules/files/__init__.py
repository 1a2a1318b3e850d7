"""Rule files: reading and writing them in every kind of file, and reading a rule back in words."""

from lightning_dfdl.rules.files.reading import RuleFile, read_rules, rules_of_rows
from lightning_dfdl.rules.files.sentences import condition_in_words, counterfactuals_in_words, sentence
from lightning_dfdl.rules.files.table import SUFFIXES
from lightning_dfdl.rules.files.words import items as split_list
from lightning_dfdl.rules.files.words import parse_range
from lightning_dfdl.rules.files.writing import rows_of_rules, write_rules, write_upgraded

__all__ = [
    "SUFFIXES",
    "RuleFile",
    "condition_in_words",
    "counterfactuals_in_words",
    "parse_range",
    "read_rules",
    "rows_of_rules",
    "rules_of_rows",
    "sentence",
    "split_list",
    "write_rules",
    "write_upgraded",
]

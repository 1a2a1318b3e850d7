"""The ways to use rules that the recipes compare, written once for every task."""

from lightning_dfdl.tasks.variants.comparison import compare, conclude, result_of, summarize
from lightning_dfdl.tasks.variants.learner import Learner
from lightning_dfdl.tasks.variants.problem import Batch, Problem, joined
from lightning_dfdl.tasks.variants.training import NAMES, Variant, fit, tuned

__all__ = [
    "NAMES",
    "Batch",
    "Learner",
    "Problem",
    "Variant",
    "compare",
    "conclude",
    "fit",
    "joined",
    "result_of",
    "summarize",
    "tuned",
]

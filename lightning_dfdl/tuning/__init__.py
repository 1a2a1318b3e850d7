"""Searching alpha and beta with Optuna."""

from lightning_dfdl.tuning.result import SearchResult, Trial, read_trials
from lightning_dfdl.tuning.searching import search

__all__ = ["SearchResult", "Trial", "read_trials", "search"]

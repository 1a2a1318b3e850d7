"""Audits that earlier releases saved or pickled."""

import math
from typing import Any

import numpy as np
import pandas as pd

ATTRIBUTES_ADDED: dict[str, Any] = {"score_metrics": {}, "guarded": {}, "record": {}}
_SINCE_FORMAT_2 = {"level": "should", "target": math.nan, "overruled": 0, "counterfactual_overruled": 0}
_SINCE_FORMAT_3 = {"when": "", "guaranteed": ""}


def complete(table: pd.DataFrame) -> pd.DataFrame:
    """Return an audit's table with the columns that its format did not have."""
    unpaired = table["then"].str.contains("(?:^| and )unchanged(?: and |$)") & (table["counterfactuals"] == 0)
    unmeasured = np.where(unpaired, "it compares a row with its counterfactual, and none was predicted", "")
    added = {**_SINCE_FORMAT_2, "distinct": table["counterfactuals"], "unmeasured": unmeasured, **_SINCE_FORMAT_3}
    return table.assign(**{name: values for name, values in added.items() if name not in table})

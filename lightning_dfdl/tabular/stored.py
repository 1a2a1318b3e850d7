"""What a ``TableModel``'s checkpoint holds beside its weights, in built-in types alone."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl._files import check_version
from lightning_dfdl.errors import RuleError, SetupError
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.files import rows_of_rules, rules_of_rows
from lightning_dfdl.tabular.columns import Ramp, Reading

VERSION = 1


class Layout(NamedTuple):
    """All that the rules and the training table decide.

    Attributes:
        start: Each output's value before training.
        unit: The size of a usual change in the outputs.
        rows: The number of training rows.
    """

    rules: RuleSet
    readings: list[Reading]
    start: list[float]
    unit: float
    rows: int

    def stored(self) -> dict[str, Any]:
        """Return it as a checkpoint holds it. Rules are the rows of a sheet, or ``None`` if one of them is code."""
        rules, sheet = self.rules, None
        space = rules.compiled.space
        with suppress(RuleError):
            sheet = rows_of_rules(list(rules), regression=space.regression)
        settings = {name: getattr(rules, name) for name in ("labels", "concepts", "threshold", "missing")}
        settings |= {"outputs": rules.outputs if space.declared else None, "regression": space.regression}
        identity = {"fingerprint": rules.fingerprint, "digests": rules.compiled.digests, "origin": rules.origin}
        found = {"version": VERSION, "sheet": sheet, "settings": settings, **identity, **self._asdict(), "rules": None}
        return dict(_built_in(found))

    @classmethod
    def restored(cls, stored: Mapping[str, Any], rules: RuleSet | None) -> "Layout":
        """Undo ``stored``. ``rules`` have to be given where they are code."""
        check_version(stored.get("version"), VERSION, "The TableModel's checkpoint")
        if rules is None and stored["sheet"] is None:
            raise SetupError("A rule of this model is Python code, which no checkpoint holds. Load it with rules=.")
        if rules is None:
            settings = stored["settings"]
            labels, concepts, regression = (settings[name] for name in ("labels", "concepts", "regression"))
            rules = RuleSet(rules_of_rows(stored["sheet"], labels, concepts, regression=regression), **settings)
            # A rule from Python comes back from its row with the same meaning, but 17 may have become 17.0.
            rules.fingerprint, rules.compiled.digests = stored["fingerprint"], stored["digests"]
            rules.origin = stored["origin"]
        if rules.fingerprint != stored["fingerprint"]:
            raise SetupError("The model was built from other rules than these. Load it with its own, or train anew.")
        readings = [
            Reading(name, kind, tuple(categories), ordered, (span[0], span[1]), tuple(Ramp(*own) for own in ramps))
            for name, kind, categories, ordered, span, ramps in stored["readings"]
        ]
        return cls(rules, readings, stored["start"], stored["unit"], stored["rows"])


def _built_in(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _built_in(own) for name, own in value.items()}
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return (tuple if isinstance(value, tuple) else list)(map(_built_in, value))
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or type(value) in (bool, int, float) else str(value)

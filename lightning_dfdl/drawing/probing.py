"""Whether a rule's edits reach the model at all. One that the encoder drops teaches nothing, and measures nothing."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lightning_dfdl.drawing.choosing import NO_RULE
from lightning_dfdl.drawing.index import fields_drawn
from lightning_dfdl.drawing.maker import Maker, Request
from lightning_dfdl.errors import SetupError, described
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.records import same
from lightning_dfdl.rules.binding import Where
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.files import condition_in_words
from lightning_dfdl.rules.regions import Plan
from lightning_dfdl.rules.rule import reads_target
from lightning_dfdl.rules.satisfying import Satisfier

Encoder = Callable[[Frame], Sequence[Any]]
_RULES_PROBED, _FIRST_LOOK = 200, 16


def reaches_model(old: Frame, new: Frame, encode: Encoder) -> bool | None:
    """Return whether some edit changes the model's inputs, or ``None`` if no row was edited at all."""
    edited = False
    for rows in np.split(np.arange(len(old)), [_FIRST_LOOK]):  # the first few nearly always show it
        before, after = old.take(rows), new.take(rows)
        if not all(map(same, before.records(), after.records())):
            edited = True
            if not all(map(same, encode(before), encode(after))):
                return True
    return False if edited else None


def unseen(fields: Sequence[Field]) -> str:
    """Say that edits leave the model's inputs as they were."""
    edit = f"editing {', '.join(map(repr, fields))}" if fields and None not in fields else "its edit"
    return (
        f"{edit} never changes the model's inputs. If the encoder reads a column that is derived from it, derive that "
        "inside the encoder. If the model does not read it at all, leave the rule out"
    )


def not_encoded(plan: Plan, error: Exception) -> str:
    """Say that a branch needs a value which the model does not take."""
    return (
        f"no row has a value of {plan.invented[0]!r} that meets it, and one that was put in was refused "
        f"({described(error)}). "
        "Add such rows, or let the encoder take unknown values"
    )


def all_dropped(rules: list[str], consequence: str) -> str:
    """Say that some rules made no counterfactual."""
    return (
        f"Every counterfactual of {named(rules)} was declined or failed its own `when`, so {consequence}. "
        "Make the generator return a record that matches `when`."
    )


def named(rules: list[str]) -> str:
    """Name some rules in a message."""
    more = f" and {len(rules) - 5:,} more" if len(rules) > 5 else ""
    return f"rule{'s' * (len(rules) > 1)} {', '.join(map(repr, rules[:5]))}{more}"


def check_edits(maker: Maker, frame: Frame, where: Where, encode: Encoder) -> Iterator[str]:
    """Refuse to train a rule whose edits never reach the model, and leave out branches that cannot be encoded."""
    rules, standing = maker.chooser.rules, maker.standing(frame, where)
    probed = ~maker.chooser.resamples & [not reads_target(rule.counterfactual) for rule in rules]
    edited = (n for n in np.flatnonzero(probed).tolist() if not maker.chooser.excused(n))
    for rule_index in islice(edited, _RULES_PROBED):
        rule, draws = rules[rule_index], Draws.of_rows(np.arange(len(frame)), 0)
        editor = maker.editor(rule_index, frame) if fields_drawn(rule) and not maker.sweeping[rule_index] else None
        for plan in [own for own in editor.drawn if own.invented] if isinstance(editor, Satisfier) else ():
            try:
                encode(plan(frame, draws).frame)
            except Exception as error:
                editor.drawn.remove(plan)  # type: ignore[union-attr]
                words = condition_in_words(plan.holds)
                yield f"Rule {rule.name!r} is not trained where {words}: {not_encoded(plan, error)}."
        drawn = np.where(standing[:, rule_index] | ~maker.chooser.needs_match[rule_index], rule_index, NO_RULE)
        made = maker.make(Request(frame, drawn, draws, where, standing=standing))
        if reaches_model(frame.take(made.rows), made.frame, encode) is False:
            fields = fields_drawn(rule) or getattr(rule.counterfactual, "fields", ())
            raise SetupError(f"Rule {rule.name!r} cannot be trained: {unseen(fields)}.")

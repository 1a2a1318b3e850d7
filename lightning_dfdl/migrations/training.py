"""Opening a callback or a data module that an earlier release pickled whole, as in a checkpoint."""

from typing import Any

from lightning_dfdl.core.head import concept_keys
from lightning_dfdl.core.metric import RuleAdherence
from lightning_dfdl.migrations.pickles import stand_in
from lightning_dfdl.training.patching.forwarding import _revived

stand_in("training.metrics", RuleAdherence=RuleAdherence)
stand_in("training._batches", "BatchMaker")
stand_in("training._forwarding", _revived=_revived)
stand_in("training._head", "ConceptHead")
stand_in("training._loaders", "Collate", "Outbox", "RuleLoader", "_Counted", "_CountedWithLength", "_Numbered")
stand_in("training._objective", "Weights")
stand_in("training._pooling", "Pooler")
stand_in("training._reader", "Access")
stand_in("training._samples", "Picker", "SampleFormat")
stand_in("training._sources", "Source", "Unlabelled")


def callback_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Return what an old callback was built with."""
    weights, access = state["_weights"], state["_access"]
    return {
        **{name: getattr(weights, name) for name in ("alpha", "beta", "on")},
        **{name: getattr(access, name) for name in ("layer", "forward", "call")},
        "rules": state["rules"],
        "pooling": access.pool._pooling,
        "backward": state["_backward"],
        "head_lr": state["_head"]._lr,
    }


def head_state(state: dict[str, Any]) -> dict[str, Any] | None:
    """Return the weights and Adam state of an old callback's head, as a checkpoint holds them."""
    old = state["_head"]
    if old.linear is None:
        return None
    tensors = {name: {"value": value, **old._adam[name]} for name, value in old.linear.named_parameters()}
    return {"concepts": concept_keys(state["rules"].compiled.space), **tensors}


def augmenter_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Return what an old data module built its state with. Rows are matched anew."""
    arguments = {"encode_batch": None, **state["arguments"]}
    kept = {name: state[name] for name in ("rules", "unlabelled", "mix", "seed", "loader")}
    return {"records": arguments.pop("records"), "arguments": arguments, **kept}

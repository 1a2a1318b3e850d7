"""Where a sample keeps its inputs and its target, and how a new record takes their place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_dfdl.core.containers import shallow
from lightning_dfdl.drawing.maker import Counterfactual
from lightning_dfdl.errors import DFDLError, RuleError, SetupError
from lightning_dfdl.frames.records import read_field, with_field

Getter = Callable[[Any], Any]
Setter = Callable[[Any, Any], Any]
Selector = int | str | Sequence[int | str] | Getter | tuple[Getter, Setter]


def like(old: Any, new: Any) -> Any:
    """Give a new value the type of the one that it replaces, so that the user's collate function can stack both."""
    if isinstance(old, torch.Tensor):
        if isinstance(new, torch.Tensor):
            return new if new.dtype == old.dtype and new.device == old.device else new.to(old.dtype).to(old.device)
        return torch.tensor(np.asarray(new), dtype=old.dtype).to(old.device)
    if isinstance(old, np.ndarray | np.generic) and old.dtype.kind in "biuf":
        return np.asarray(new, dtype=old.dtype)[()]
    return new


def _tensors_in(batch: Any, depth: int = 2) -> list[torch.Tensor]:
    keyed = hasattr(batch, "keys") and callable(getattr(batch, "values", None))  # those of a DataFrame are an array
    members = batch.values() if keyed else batch if isinstance(batch, list | tuple) else ()
    found = [batch] if isinstance(batch, torch.Tensor) else []
    return found + [tensor for member in (members if depth else ()) for tensor in _tensors_in(member, depth - 1)]


def check_order(batch: Any, targets: list[Any]) -> None:
    """Refuse a batch that holds its samples' targets in another order, since rules are matched to rows by position."""
    try:
        wanted = np.array([np.asarray(target, dtype=np.float64).ravel() for target in targets])
    except (TypeError, ValueError, RuntimeError):
        return
    alike = [t for t in _tensors_in(batch) if t.shape[:1] == (len(wanted),) and t.numel() == wanted.size]
    found = [tensor.detach().cpu().double().numpy().reshape(wanted.shape) for tensor in alike]
    in_order = any(np.allclose(rows, wanted, equal_nan=True) for rows in found)
    if not in_order and any(np.allclose(np.sort(rows, axis=0), np.sort(wanted, axis=0)) for rows in found):
        raise SetupError(
            "The loader's collate_fn reorders the rows of a batch, so rules would be applied to the wrong ones. "
            "Keep their order; for packed sequences, pass enforce_sorted=False instead of sorting. "
            "Or pass its ready batches to RuleLoader, with RuleLoss in your own step or loop."
        )


class Picker:
    """Reads and replaces one part of a sample. Several keys read as a dict, and several indices as a tuple."""

    def __init__(self, argument: str, selector: Any) -> None:
        self._argument = argument
        several = isinstance(selector, list | tuple)
        functions = list(selector) if several else [selector]
        self._functions = functions if functions and all(map(callable, functions)) else None
        self._keys = list(selector) if several else None
        self._key = selector
        self.by_key = self._functions is None and not several
        self.several = several and self._functions is None
        if self._functions is None and not (functions and all(isinstance(key, int | str) for key in functions)):
            raise SetupError(f"{argument} is {selector!r}. Give an index, a key, a list of keys, or (getter, setter).")

    def get(self, sample: Any) -> Any:
        """Return the part."""
        if self._functions:
            return self._functions[0](sample)
        try:
            if self._keys is None:
                return read_field(sample, self._key)
            values = [read_field(sample, key) for key in self._keys]
        except RuleError as error:
            raise SetupError(f"{self._argument}={self._key!r} does not fit the samples. {error}") from None
        return dict(zip(self._keys, values, strict=True)) if isinstance(self._keys[0], str) else tuple(values)

    def put(self, sample: Any, value: Any) -> Any:
        """Return a copy of the sample with the part replaced."""
        if self._functions:
            if len(self._functions) < 2:
                raise SetupError(
                    f"Counterfactuals have to replace the {self._argument} of a sample, and {self._argument}= is only "
                    "a getter. Pass (getter, setter), where setter(sample, value) returns the new sample."
                )
            edited = shallow(sample)
            returned = self._functions[1](edited, value)
            return edited if returned is None else returned
        if self._keys is None:
            return with_field(sample, self._key, like(read_field(sample, self._key), value))
        for place, key in enumerate(self._keys):
            by_key = hasattr(value, "keys")
            if (key not in value) if by_key else len(value) != len(self._keys):
                raise SetupError(
                    f"A counterfactual's {self._argument} lack {key!r}. Return all of {self._keys}, "
                    f"or name fewer in {self._argument}=."
                )
            sample = with_field(sample, key, like(read_field(sample, key), value[key if by_key else place]))
        return sample


class SampleFormat:
    """The ``inputs``, ``target`` and ``encode`` arguments, with defaults taken from the first sample."""

    def __init__(
        self,
        inputs: Selector | None,
        target: Selector | None,
        encode: Getter | None = None,
        encode_batch: Any = None,
        *,
        needs_target: bool = True,
    ) -> None:
        if encode is not None and encode_batch is not None:
            raise SetupError("encode= and encode_batch= do the same job. Pass only one of them.")
        if encode_batch is not None and not callable(getattr(encode_batch, "transform", encode_batch)):
            raise SetupError(f"encode_batch is {encode_batch!r}. Give a fitted transformer, or a function.")
        self._inputs = None if inputs is None else Picker("inputs", inputs)
        self._target = None if target is None else Picker("target", target)
        self._target_keys = list(target) if isinstance(target, list | tuple) else [target]
        self.encode, self.encode_batch, self._needs_target = encode, encode_batch, needs_target
        self.encodes = encode is not None or encode_batch is not None

    def _settle(self, sample: Any) -> tuple[Picker, Picker]:
        if self._inputs is None or self._target is None:
            several_parts = hasattr(sample, "keys") or (isinstance(sample, tuple | list) and len(sample) > 1)
            if isinstance(sample, tuple | list) and len(sample) == 2:
                self._inputs = self._inputs or Picker("inputs", 0)
                self._target = self._target or Picker("target", 1)
            elif isinstance(sample, Mapping) and all(key in sample for key in self._target_keys) and self._target:
                self._inputs = Picker("inputs", [key for key in sample if key not in self._target_keys])
            elif not self._needs_target and self._target is None and (self._inputs or not several_parts):
                whole = (lambda sample: sample, lambda sample, new: like(sample, new))
                self._inputs = self._inputs or Picker("inputs", 0 if isinstance(sample, tuple | list) else whole)
                self._target = Picker("target", lambda sample: None)
            else:
                holds = f"keys {list(sample.keys())}" if hasattr(sample, "keys") else "no (x, y) pair"
                raise SetupError(
                    f"Cannot tell a sample's inputs from its target: it is a {type(sample).__name__} with {holds}. "
                    "Pass inputs= and target= to RuleAugmentDataModule or audit: an index, a key or a list of keys."
                )
        return self._inputs, self._target

    def inputs(self, sample: Any) -> Any:
        """Return the sample's model inputs."""
        return self._settle(sample)[0].get(sample)

    @property
    def several_inputs(self) -> bool:
        """Whether the inputs are several parts of a sample."""
        return self._inputs is not None and self._inputs.several

    def reads_batches(self, sample: Any) -> bool:
        """Return whether inputs and target are each under one key, which a default collate function keeps."""
        inputs, target = self._settle(sample)
        return inputs.by_key and target.by_key

    def with_inputs(self, sample: Any, inputs: Any) -> Any:
        """Return the sample, or such a batch, with other inputs."""
        return self._settle(sample)[0].put(sample, inputs)

    @staticmethod
    def like_inputs(batch: torch.Tensor, rows: Any) -> torch.Tensor:
        """Return what ``encode_batch`` gave as a tensor like a batch's inputs."""
        try:
            found: torch.Tensor = like(batch, rows).reshape(len(rows), *batch.shape[1:])
        except (TypeError, ValueError, RuntimeError) as error:
            raise SetupError(
                f"encode_batch did not return rows of shape {tuple(batch.shape[1:])}, as a sample's inputs are: {error}"
            ) from error
        return found

    def inputs_of_batch(self, batch: Any) -> Any:
        """Return a batch's model inputs. A collate function that tokenises gives other keys than the samples have."""
        assert self._inputs is not None
        try:
            return self._inputs.get(batch)
        except SetupError:
            if not hasattr(batch, "keys"):
                return batch[0]
            return {key: value for key, value in batch.items() if key not in (*self._target_keys, "label", "labels")}

    def target(self, sample: Any) -> Any:
        """Return the sample's label. Several keys give one list."""
        target = self._settle(sample)[1].get(sample)
        return list(target.values()) if isinstance(target, dict) else target

    def with_counterfactual(self, sample: Any, made: Counterfactual) -> Any:
        """Return the sample with a counterfactual's inputs, and with its target if it has one."""
        inputs = made.inputs
        try:
            if inputs is None:
                inputs = self.encode(made.record) if self.encode else made.record
            sample = self.with_inputs(sample, inputs)
            return sample if made.target is None else self.with_target(sample, made.target)
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            if isinstance(error, DFDLError):
                raise
            raise SetupError(
                f"A new record could not become a sample's inputs: {type(error).__name__}: {error}. A generator must "
                "return a record of the form that it got, and encode= just what inputs= picks from a sample."
            ) from error

    def with_target(self, sample: Any, target: Any) -> Any:
        """Return the sample with another label."""
        return self._settle(sample)[1].put(sample, target)

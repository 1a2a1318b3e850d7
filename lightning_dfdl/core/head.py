"""The concept head and its optimizer. They live outside the module, so that its checkpoint stays the plain model."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from lightning_dfdl.errors import DFDLWarning
from lightning_dfdl.rules.fingerprint import digest
from lightning_dfdl.rules.space import OutputSpace

MOST_UNNAMED = 1000
_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM_DEFAULTS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


def concept_keys(space: OutputSpace) -> list[str]:
    """Identify each concept by its name and its meaning, so that a saved row of the head fits only the same one."""
    meanings: Any = space.edges.tolist() if space.regression else None
    meanings = meanings or [sorted(space.atoms[atom] for atom in members) for members in space.members]
    return [digest([name, meaning]) for name, meaning in zip(space.concepts, meanings, strict=True)]


def with_few_concepts(space: OutputSpace, named: Iterable[str]) -> OutputSpace:
    """Return the space with one concept for all that no rule speaks of, if those are very many.

    The head would otherwise be as wide as the last layer, and double the cost of a step.
    """
    spoken_of = set(space.atoms_of(name for name in named if name in space.concepts))
    kept = {
        name: atoms for name, atoms in zip(space.concepts, space.members, strict=True) if spoken_of.intersection(atoms)
    }
    if space.regression or len(space.concepts) - len(kept) <= MOST_UNNAMED:
        return space
    kept[""] = tuple(sorted(set(range(len(space.atoms))).difference(*kept.values())))
    smaller = copy.copy(space)
    vars(smaller).pop("shares", None)
    smaller.concepts, smaller.members = {name: place for place, name in enumerate(kept)}, list(kept.values())
    return smaller


class ConceptHead:
    """A linear map from the model's features to concept logits, trained by its own Adam."""

    def __init__(self, space: OutputSpace, lr: float) -> None:
        self._space, self._lr = space, lr
        self.linear: nn.Linear | None = None
        self._adam: dict[str, dict[str, Tensor]] = {}

    @property
    def space(self) -> OutputSpace:
        """The space whose concepts it predicts."""
        return self._space

    def over(self, space: OutputSpace) -> "ConceptHead":
        """Return a new head for other concepts."""
        return ConceptHead(space, self._lr)

    def _build(self, width: int, dtype: torch.dtype) -> nn.Linear:
        concepts = len(self._space.concepts)
        self.linear = linear = nn.Linear(width, concepts, device="meta")
        # The same start on every rank, and none of the user's random numbers.
        uniform = torch.rand(concepts, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        linear.weight = nn.Parameter(((2 * uniform - 1) / width**0.5).to(dtype))
        linear.bias = nn.Parameter(torch.zeros(concepts, dtype=dtype))
        self._adam = {
            name: {"step": torch.zeros((), dtype=torch.float32)} | {key: torch.zeros_like(value) for key in _MOMENTS}
            for name, value in linear.named_parameters()
        }
        return linear

    def __call__(self, features: Tensor) -> Tensor:
        device, dtype = features.device, torch.promote_types(features.dtype, torch.float32)
        if self.linear is not None and self.linear.in_features != features.shape[1]:
            warnings.warn(
                f"The concept head was trained on {self.linear.in_features} features, and the model now gives "
                f"{features.shape[1]}, so the head starts anew. Use the same layer= and pooling= to keep it.",
                DFDLWarning,
                stacklevel=2,
            )
            self.linear = None
        linear = self.linear or self._build(features.shape[1], dtype)
        if linear.weight.device != device or linear.weight.dtype != dtype:
            linear.to(device, dtype)
            for state in self._adam.values():
                state.update({key: state[key].to(device, dtype) for key in _MOMENTS}, step=state["step"].to(device))
        return nn.functional.linear(features.to(dtype), linear.weight, linear.bias)

    def zero_grad(self) -> None:
        """Forget the gradients."""
        if self.linear is not None:
            self.linear.weight.grad = self.linear.bias.grad = None

    @torch.no_grad()
    def step(
        self,
        add_up: Callable[[Tensor], Tensor] | None,
        ranks: int,
        loss_scale: float | Tensor | None,
        clip: float | None,
        *,
        by_value: bool = False,
        found_inf: Any = 0,
    ) -> None:
        """Do for the head what a trainer does for the model: all-reduce, unscale, clip, step."""
        if self.linear is None or self.linear.weight.grad is None:
            return
        parameters: list[Tensor] = [self.linear.weight, self.linear.bias]
        grads: list[Any] = [parameter.grad for parameter in parameters]
        if add_up is not None:
            mean = add_up(torch.column_stack(grads)) / ranks
            grads[0].copy_(mean[:, :-1])
            grads[1].copy_(mean[:, -1])
        skip = None
        if loss_scale is not None:  # fused Adam skips on the device, which spares a wait for the host
            overflows = sum((~grad.div_(loss_scale).isfinite()).sum() for grad in grads)
            skip = torch.as_tensor(overflows + found_inf > 0).float()
        if clip:
            (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, clip)
        first, second, steps = ([state[key] for state in self._adam.values()] for key in (*_MOMENTS, "step"))
        adam(parameters, grads, first, second, [], steps, fused=True, found_inf=skip, lr=self._lr, **_ADAM_DEFAULTS)
        self.zero_grad()

    def state_dict(self) -> dict[str, Any] | None:
        """Return the weights and Adam's state, or ``None`` before the first step."""
        if self.linear is None:
            return None
        state: dict[str, Any] = {"concepts": concept_keys(self._space)}
        for name, parameter in self.linear.named_parameters():
            tensors = {"value": parameter, **self._adam[name]}
            state[name] = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any] | None) -> int:
        """Restore the rows of the concepts that still exist, and return their number. Other rows start anew."""
        self.linear = None
        saved = {key: row for row, key in enumerate(state["concepts"])} if state else {}
        pairs = [(row, saved[key]) for row, key in enumerate(concept_keys(self._space)) if key in saved]
        if not state or not pairs:
            return 0
        rows, saved_rows = map(list, zip(*pairs, strict=True))
        weight = state["weight"]["value"]
        for name, parameter in self._build(weight.shape[1], weight.dtype).named_parameters():
            self._adam[name]["step"].copy_(state[name]["step"])
            for key in ("value", *_MOMENTS):
                self._adam[name].get(key, parameter)[rows] = state[name][key].cpu()[saved_rows]
        return len(pairs)

"""A data module that stands in for the user's own, and that Lightning cannot tell from it."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

from lightning_dfdl._namespaces import DATA_MODULES, MODULES, DataModule, namespace_of
from lightning_dfdl.training.patching.internals import take_own_hyperparameters

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_HOOKS = (
    "prepare_data",
    "setup",
    "teardown",
    "on_exception",
    "state_dict",
    "load_state_dict",
    "train_dataloader",
    "val_dataloader",
    "test_dataloader",
    "predict_dataloader",
    *TRANSFER_HOOKS,
)


@cache
def _defaults(name: str) -> list[Any]:
    return [getattr(base, name, None) for base in (*DATA_MODULES, *MODULES)]


def own_hook(owner: Any, name: str) -> Callable[..., Any] | None:
    """Return a hook of the user's data module or module, unless it is Lightning's default."""
    hook = getattr(owner, name, None)
    return None if getattr(hook, "__func__", hook) in _defaults(name) else hook


class _Hook:
    """Looks overridden only where the user has overridden it: a hook that is merely defined hides the module's own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: "Forwarding | None", owner: type) -> Any:
        default = getattr(namespace_of(instance and instance.trainer).LightningDataModule, self._name)
        return default if instance is None else instance._hook(self._name) or default.__get__(instance)


@cache
def _named(cls: type, qualname: str) -> type:
    return type(cls.__name__, (cls,), {"__qualname__": qualname, "__module__": cls.__module__, "_unnamed": cls})


def _revived(cls: type, qualname: str) -> Any:
    return object.__new__(cls if qualname == cls.__qualname__ else _named(cls, qualname))


class Forwarding(DataModule):
    """Passes hooks, attribute reads and attribute writes on. Its own state is in attributes named ``_dfdl*``."""

    def __init__(self, data: Any, val: Any) -> None:
        inner = isinstance(data, DATA_MODULES)
        self._dfdl_inner: Any = data if inner else DataModule()
        self._dfdl_module = data if isinstance(data, MODULES) else None
        loaders = {"train_dataloader": None if inner or isinstance(data, MODULES) else data, "val_dataloader": val}
        self._dfdl_loaders = {name: loader for name, loader in loaders.items() if loader is not None}
        self._dfdl_asks_module = not inner
        take_own_hyperparameters(self._dfdl_inner)
        if own_hook(self._dfdl_inner, "state_dict"):
            # Lightning files a data module's state under its class's name, and checkpoints must resume without us.
            object.__setattr__(self, "__class__", _named(cast(type, type(self)), type(data).__qualname__))

    def _hook(self, name: str) -> Callable[..., Any] | None:
        if name in self._dfdl_loaders:
            return lambda: self._dfdl_loaders[name]
        if self._dfdl_asks_module and name.endswith("_dataloader"):
            module = self._dfdl_module
            return own_hook(getattr(self.trainer, "lightning_module", None) if module is None else module, name)
        return own_hook(self._dfdl_inner, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_dfdl", "__")):
            raise AttributeError(name)
        return getattr(self._dfdl_inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(("_dfdl", "__")):
            object.__setattr__(self, name, value)
        else:
            setattr(self._dfdl_inner, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (vars(type(self)).get("_unnamed", type(self)), type(self).__qualname__), vars(self)


for _name in _HOOKS:
    setattr(Forwarding, _name, _Hook(_name))
Forwarding.name = property(lambda self: self._dfdl_inner.name)  # type: ignore[assignment]

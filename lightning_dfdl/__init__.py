"""Domain rules, logic reasoning and certified robustness for PyTorch Lightning.

Names load on first use, so that the command line starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_dfdl.errors import DFDLError as DFDLError
    from lightning_dfdl.errors import DFDLWarning as DFDLWarning

__version__ = "0.1.0"

_EXPORTS = {
    "errors": ["DFDLError", "DFDLWarning"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})

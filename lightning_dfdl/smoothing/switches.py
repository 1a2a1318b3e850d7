"""Holding off torch's global switches that round products and sums more coarsely than their dtype does.

With one of them on, a model is another classifier, though its weights and its precision's name are the same.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from lightning_dfdl.errors import SetupError

# Each follows its parent while it is "none", so parents come first: a child then reads as it was itself set.
_FLOAT32_MODES = [
    ("generic", "all"),
    *((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")),
]
# Torch's own names, since not all have a public one. Older releases lack some of these, and what they switch on.
_FLAGS = (
    "onednn_allow_tf32",
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cpu_allow_fp16_reduced_precision_reduction",
    "math_sdp_allow_fp16_bf16_reduction",
)
_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")

_lock, _holders, _undo = threading.Lock(), list[None](), ExitStack()


def _cudnn_allows_tf32() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # the flag disagrees with the modes, which are off by now
        return True


def _switches() -> Iterator[tuple[Callable[[], object], Callable[..., object], object]]:
    """Yield how to read each switch, how to set it, and its value when off."""
    native = vars(torch._C)
    for mode in _FLOAT32_MODES if "_get_fp32_precision_getter" in native else ():
        read, write = native["_get_fp32_precision_getter"], native["_set_fp32_precision_setter"]
        yield partial(read, *mode), partial(write, *mode), "none"
    # These two overwrite some of the modes, and so are put back before them.
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    yield _cudnn_allows_tf32, native["_set_cudnn_allow_tf32"], False
    for flag in _FLAGS:
        if f"_get_{flag}" in native and native[f"_get_{flag}"]():
            yield native[f"_get_{flag}"], native[f"_set_{flag}"], False


@contextmanager
def switches_off() -> Iterator[None]:
    """Compute exactly in each tensor's own dtype. The switches are the process's: the last thread out restores them."""
    try:
        with _lock:
            _holders.append(None)
            for read, write, off in _switches() if len(_holders) == 1 else ():
                before = read()
                _undo.callback(write, *(before if isinstance(before, tuple) else [before]))
                write(off)
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _undo.close()


def check_environment(device: torch.device) -> None:
    """Refuse the one switch that a running process cannot turn off."""
    for name in _VARIABLES if device.type == "cpu" else ():
        if os.environ.get(name, "").lower() not in ("", "strict"):
            raise SetupError(
                f"{name}={os.environ[name]} lets the CPU round float32 products, which makes the model another "
                "classifier than a certificate would name. Start Python without that variable."
            )

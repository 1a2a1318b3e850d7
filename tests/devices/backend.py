"""A torch backend named ``standin``: plain tensors on a device of their own, computed by the CPU's kernels.

It refuses what CUDA refuses (mixed devices, another device's generator, NumPy), has its own random stream, and can
refuse float64 as Apple's MPS does. A backend cannot be removed, so install it in a process that will end.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "standin"
aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ONLY_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_COMPOSITE_ON_CPU = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "_to_copy")
_AUTOCAST = ("linear", "conv1d", "conv2d", "matmul", "mm", "addmm", "bmm")
_GENERATOR = torch.Generator

state = SimpleNamespace(float64=True, stream=torch.Generator(), generators={}, libraries=())


def _here(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory  # keeps it alive, and leads back to it
    return storage


def _point(tensor, storage, offset, size, stride=()):
    if storage.device.type != NAME:
        raise RuntimeError(f"Attempted to set the storage of a tensor on {NAME} to a storage on {storage.device}")
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, offset, size, stride)


def _upload(host, into=None):
    """Return a tensor on the device that shares ``host``'s memory."""
    if host.dtype == torch.float64 and not state.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    return _point(tensor, _storage(host.untyped_storage()), host.storage_offset(), host.shape, host.stride())


def _download(value):
    """Return the CPU's view of an argument."""
    if isinstance(value, torch.device):
        return _CPU
    if not _here(value):
        return value
    storage = value.untyped_storage()
    memory = getattr(storage, "memory", None)
    if memory is None:  # torch made this storage itself, around a pointer
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())


def _check_placement(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name in _TAKE_CPU_INDICES:
        if not _here(args[0]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        args = (args[0], *args[2:])
    written = args[:1] if op._schema.is_mutable else ()
    listed = [item for value in args if isinstance(value, list | tuple) for item in value]
    strays = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor) and not _here(value)]
    if any(one.ndim or any(one is other for other in (*written, *listed)) for one in strays):  # a lone scalar may join
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu, in {op}")


@contextmanager
def _drawing_from_own_stream():
    cpu = torch.get_rng_state()
    torch.set_rng_state(state.stream.get_state())
    try:
        yield
    finally:
        state.stream.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu)


def _kernel(op, *args, **kwargs):
    if op is not aten._to_copy.default:
        _check_placement(op, args, kwargs)
    generators = [value for value in (*args, *kwargs.values()) if isinstance(value, _GENERATOR)]
    if any(one._cdata not in state.generators for one in generators):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    random = torch.Tag.nondeterministic_seeded in op.tags and not generators
    host_args, host_kwargs = tree_map(_download, (args, kwargs))
    # The dispatcher hands over `x % 2` with a number where the overload wants a tensor.
    numbers = any(
        isinstance(value, int | float) and str(wanted.type) == "Tensor"
        for value, wanted in zip(args, op._schema.arguments, strict=False)
    )
    with _drawing_from_own_stream() if random else nullcontext():
        result = (op.overloadpacket if numbers else op)(*host_args, **host_kwargs)
    if (kwargs.get("device") or torch.device(NAME)).type == "cpu":
        return result
    pairs = zip(tree_leaves((host_args, host_kwargs)), tree_leaves((args, kwargs)), strict=True)
    originals = {id(host): given for host, given in pairs if _here(given)}

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        return _upload(value, originals.get(id(value)) if op._schema.is_mutable else None)  # it may have been resized

    return tree_map(back, result)


def _copy(source, target, non_blocking=False):
    if non_blocking and not state.float64 and not _here(target):
        raise RuntimeError("A non_blocking copy from MPS to the CPU returns before its values have arrived")
    _download(target).copy_(_download(source))
    return target


def _autocast(op, *args, **kwargs):
    def lower(value):
        castable = _here(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(torch.get_autocast_dtype(NAME)) if castable else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return op(*map(lower, args), **kwargs)


class _Generator(_GENERATOR):
    """Torch lets a backend in Python have no generators, so these are the CPU's under another name."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return _GENERATOR(device)
        generator = super().__new__(cls)
        return state.generators.setdefault(generator._cdata, generator)  # a kernel gets a new Python object

    @property
    def device(self):
        return torch.device(NAME, 0)


class _AnyGenerator(type):
    def __call__(cls, device="cpu"):
        return _Generator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, _GENERATOR)


def _device_module():
    return SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: nullcontext(),
        synchronize=lambda device=None: None,
        manual_seed_all=state.stream.manual_seed,
        get_rng_state=lambda device=None: state.stream.get_state(),
        set_rng_state=lambda new, device=None: state.stream.set_state(new),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )


def _operators():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")
    yield from (getattr(aten, name).default for name in _COMPOSITE_ON_CPU)


def install(*, float64):
    """Register the backend in this process, and return its one device."""
    state.float64 = float64
    state.libraries = kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    for op in dict.fromkeys(_operators()):
        metadata = op.overloadpacket.__name__ in _ONLY_METADATA | {"set_"}
        kernels.impl(op, partial(op.redispatch, _CPU_KERNEL) if metadata else partial(_kernel, op), "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST:
        kernels.impl(name, partial(_autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    torch.Generator = _AnyGenerator("Generator", (), {})
    # There is no allocator, which copying and loading a storage would use.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: _storage(clone(self.memory)) if self.device.type == NAME else clone(self)
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, place: _storage(storage) if place.startswith(NAME) else None
    )
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME, 0)

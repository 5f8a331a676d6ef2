"""A pretend CUDA or Apple MPS device, on which fewsight takes its real branches for that device.

The arithmetic is done on the CPU. Each storage is marked as being on the device or on the host, and PyTorch's
rules are enforced: no operation mixes the two, NumPy takes no device tensor, and MPS has no float64.

It imitates no kernels, autocast lists, streams, compiling or NCCL, and it holds for the calling thread only.
So it finds misplaced tensors. It says nothing about speed or numerical results on real hardware.
"""

import contextlib
import inspect
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch

# These look at the machine's devices when they are imported, so they must be imported before it pretends.
import torch._dynamo
import torch.optim.optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = ("cuda", "mps")
_aten = torch.ops.aten
# A device tensor may be indexed by a host tensor, though not the other way round.
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_COPYING = {_aten.copy_, _aten.set_}
_PLACE_PROPERTIES = ("device", "is_cpu", "is_cuda", "is_mps")


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_pretend_device", False)


def _tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class PretendDevice(TorchDispatchMode):
    """Sees every operator, in the backward pass too. It checks the inputs' places and marks the outputs'."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.operators = Counter()
        """How often each operator has run on the device."""
        self._is_transferring = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = _tensors_in(args, kwargs)
            is_exempt = self._is_transferring or func.overloadpacket in _COPYING
            if is_exempt or not any(map(is_on_device, inputs)):
                return func(*args, **kwargs)
            self.operators[func.overloadpacket.__name__] += 1
            _check_places(func, inputs)
            result = func(*args, **kwargs)
            for tensor in _tensors_in(result):
                self.mark(tensor)
            return result

    def mark(self, tensor):
        """Declare that a new tensor is on the device."""
        if self.kind == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        with torch._C.DisableTorchFunction():
            tensor.untyped_storage().is_on_pretend_device = True
        return tensor

    def transfer(self, tensor, to_device):
        """Return the tensor itself if it is already there, and otherwise a copy that is."""
        if is_on_device(tensor) == to_device:
            return tensor
        self._is_transferring = True
        try:
            copy = tensor.clone()
        finally:
            self._is_transferring = False
        return self.mark(copy) if to_device else copy


def _check_places(operator, inputs):
    """Raise as PyTorch does, for an operator with at least one input on the device."""
    target = inputs[0]
    if operator.overloadpacket in _INDEXING:
        is_mixed = not is_on_device(target)
    else:
        # PyTorch takes a host scalar anywhere, unless it is to be written to.
        has_host_array = any(each.ndim and each.numel() and not is_on_device(each) for each in inputs)
        is_mixed = has_host_array or (operator._schema.is_mutable and not is_on_device(target))
    if is_mixed:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


class _DeviceInterface(TorchFunctionMode):
    """Answers the calls from Python that name a device, ask for one or move a tensor."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.kind = device.kind

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.to:
            return self._to(*args, **kwargs)
        if func is torch.Tensor.cpu:
            return self._to(args[0], "cpu")
        if func is torch.Tensor.cuda:
            return self._to(args[0], "cuda")
        if func is torch.Tensor.pin_memory:
            return self._pinned(args[0])
        if func is not torch._C._nn._parse_to and self._is_named(kwargs.get("device")):
            return self._created(func, args, kwargs)
        if args and isinstance(args[0], torch.Tensor) and is_on_device(args[0]):
            return self._call_on_device_tensor(func, args, kwargs)
        return func(*args, **kwargs)

    def _is_named(self, device):
        return isinstance(device, str | torch.device) and torch.device(device).type == self.kind

    def _to(self, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            device = torch.device(self.kind) if is_on_device(args[0]) else args[0].device
            dtype = args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or tensor.dtype, "copy": copy, "memory_format": memory_format}
        if device is None:
            return tensor.to(**options)
        if self._is_named(device):
            return self.device.transfer(tensor.to(**options), to_device=True)
        # Any other device than the CPU is asked for in earnest, and fails as it does on this machine.
        return self.device.transfer(tensor, to_device=False).to(device, **options)

    def _pinned(self, tensor):
        if is_on_device(tensor):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return tensor

    def _created(self, func, args, kwargs):
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.kind}' device type for generator but found 'cpu'")
        # A copy, because the result may share its memory with an argument.
        return self.device.transfer(func(*args, **kwargs | {"device": "cpu"}), to_device=True)

    def _call_on_device_tensor(self, func, args, kwargs):
        if func in (torch.Tensor.numpy, torch.Tensor.__array__) and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.kind}:0 device type tensor to numpy")
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone()
        # Reading a property arrives as the ``__get__`` of its descriptor.
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        if name in _PLACE_PROPERTIES:
            return torch.device(self.kind, 0) if name == "device" else name == f"is_{self.kind}"
        return func(*args, **kwargs)


def _stand_ins(kind):
    """Return, by dotted name, the functions that would ask the real hardware."""
    autocast = torch.autocast
    group_tensors = torch._C._group_tensors_by_device_and_dtype

    def autocast_on_cpu(device_type, dtype=None, enabled=True, **options):
        return autocast("cpu", dtype or torch.bfloat16, enabled, **options)

    def group_by_pretend_device(lists, with_indices=False):
        groups = {}
        for (device, dtype), group in group_tensors(lists, with_indices).items():
            first_tensor = group[0][0][0]
            groups[torch.device(kind, 0) if is_on_device(first_tensor) else device, dtype] = group
        return groups

    shared = {
        "torch.accelerator.synchronize": lambda *_: None,
        "torch.autocast": autocast_on_cpu,
        "torch._C._group_tensors_by_device_and_dtype": group_by_pretend_device,
        "torch.backends.mps.is_available": lambda: kind == "mps",
        "torch.cuda.is_available": lambda: kind == "cuda",
        "torch.cuda.device_count": lambda: int(kind == "cuda"),
    }
    if kind == "mps":
        return shared
    event = SimpleNamespace(synchronize=lambda: None)
    stream = SimpleNamespace(record_event=lambda: event, is_capturing=lambda: False)
    return shared | {
        "torch.accelerator.current_stream": lambda *_: stream,
        "torch.cuda.current_stream": lambda *_: stream,
        "torch.cuda.get_arch_list": lambda: ["sm_75", "sm_90"],
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.get_device_name": lambda *_: "a pretend GPU",
        "torch.cuda.max_memory_allocated": lambda *_: 2**20,
        "torch.cuda.mem_get_info": lambda *_: (2**34, 2**34),
        "torch.cuda.reset_peak_memory_stats": lambda *_: None,
    }


def _forget_cached_tensors():
    """Empty fewsight's caches by device, or a later test on a real GPU would get pretend tensors."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("fewsight.")]
    for module in modules:
        for value in vars(module).values():
            if hasattr(type(value), "cache_clear") and "device" in inspect.signature(value).parameters:
                value.cache_clear()


@contextlib.contextmanager
def pretend_device(kind):
    """Make this machine seem to have one device of ``kind``, and yield its :class:`PretendDevice`."""
    _forget_cached_tensors()
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_cached_tensors)
        for name, stand_in in _stand_ins(kind).items():
            stack.enter_context(mock.patch(name, stand_in))
        device = stack.enter_context(PretendDevice(kind))
        stack.enter_context(_DeviceInterface(device))
        yield device

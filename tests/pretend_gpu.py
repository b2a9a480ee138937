"""A stand-in GPU, `cpu:1`, which computes on the CPU and raises wherever CUDA would.

A tensor is on it if its storage is marked. It also counts the reads that would make the host wait.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

GPU, CPU = torch.device("cpu", 1), torch.device("cpu")
READS = {"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__getitem__", "__setitem__"}
MAY_MIX |= {"to", "type_as", "view_as", "expand_as", "_foreach_copy_"}


def tensors_in(value):
    return [x for x in tree_flatten(value)[0] if isinstance(x, torch.Tensor)]


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def on_gpu(tensor):
    return getattr(storage(tensor), "pretend", False)


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads = 0

    def destination(self, name, args, kwargs):
        """True for the GPU, False for the CPU, and None if the call names no device."""
        given = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
        for x in given:
            if isinstance(x, torch.Tensor | torch.device | str):
                return on_gpu(x) if isinstance(x, torch.Tensor) else torch.device(x) == GPU
        return False if name == "cpu" else None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cpu") and on_gpu(args[0]):
                return GPU if attribute == "device" else False
            result = function(*args)
            if attribute == "grad" and result is not None and on_gpu(args[0]):
                storage(result).pretend = True  # autograd made it, out of our sight
            return result

        inputs = tensors_in((args, kwargs))
        here = [x for x in inputs if on_gpu(x)]
        strays = [x for x in inputs if not on_gpu(x) and x.ndim and x.numel()]
        if name in ("__getitem__", "__setitem__") and here and not on_gpu(args[0]):
            raise RuntimeError(f"{name}: a tensor on the CPU is indexed or set from the device")
        if here and strays and name not in MAY_MIX:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if here and name in ("numpy", "__array__"):
            raise TypeError("can't convert a tensor on the device to numpy")
        self.reads += bool(here) and name in READS

        to_gpu = self.destination(name, args, kwargs)
        result = function(*args, **kwargs)
        if to_gpu is not None and isinstance(result, torch.Tensor):
            # A real transfer makes a copy, where this one may have shared its memory.
            if name in ("to", "cpu", "as_tensor", "asarray") and to_gpu != bool(
                inputs and on_gpu(inputs[0])
            ):
                result = result.clone()
            elif name == "to" and result.dtype == args[0].dtype and not kwargs.get("copy"):
                return args[0]
            storage(result).pretend = to_gpu
        elif here and name not in ("copy_", "__set__"):
            for x in tensors_in(result):
                if not any(storage(x) is storage(stray) for stray in inputs if not on_gpu(stray)):
                    storage(x).pretend = True
        return result

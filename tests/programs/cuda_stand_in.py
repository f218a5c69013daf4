"""Builds and loads the stand-in for NVIDIA's driver. As a program, it builds it at the path that it is given."""

import ctypes
import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
KERNEL = HERE.parent.parent / "recorder" / "core" / "src" / "cuda"


def nvidia_tools():
    """The folder with NVIDIA's `cuda.h`, `ptxas` and `nvdisasm`. They come with PyTorch on Linux, inside Triton."""
    spec = importlib.util.find_spec("triton")
    return spec and Path(spec.origin).parent / "backends" / "nvidia"


def build(library):
    checks = ["-fsanitize=bounds,shift,integer-divide-by-zero", "-fsanitize-undefined-trap-on-error"]
    includes = [f"-I{KERNEL}", f"-I{nvidia_tools() / 'include'}"]
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", *checks, *includes]
    subprocess.run(["c++", *options, HERE / "cuda_driver.cpp", "-o", library], check=True)
    return library


class Driver:
    """The stand-in's `stand_in_*` functions, without that prefix. Each device has a current stream."""

    def __init__(self, library):
        from traintape import _native

        self._library, self.streams, self._placed = ctypes.CDLL(str(library)), {0: 0, 1: 0}, {}
        _native.enable_cuda(library, self.streams.get)

    def __getattr__(self, name):
        function = getattr(self._library, f"stand_in_{name}")
        function.restype = {"breaches": ctypes.c_char_p, "context_depth": ctypes.c_int}.get(name, ctypes.c_long)
        return lambda *given: function(*(own.encode() if type(own) is str else ctypes.c_long(own) for own in given))

    def on_device(self, tensor, device=0):
        """A copy that passes for a CUDA tensor. The device's memory ends right at its first and last element."""
        import torch

        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        storage = tensor.untyped_storage().clone()
        copy = torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.numel():
            self.place(copy.data_ptr(), span * tensor.element_size(), device)
        self._placed[storage.data_ptr()] = (storage, device)
        torch.Tensor.get_device = lambda own: self._device_of(own)
        torch.Tensor.is_cuda = property(lambda own: own.get_device() >= 0)
        torch.Tensor.is_cpu = property(lambda own: own.get_device() < 0)
        return copy

    def _device_of(self, tensor):
        if tensor.device.type == "cuda":
            return tensor.device.index
        return self._placed.get(tensor.untyped_storage().data_ptr(), (None, -1))[1] if tensor.numel() else 0

    def take_all_tensors(self):
        """From now on, every CPU tensor passes for one on the first device."""
        import torch

        self.be_prompt()
        torch.Tensor.is_cpu, torch.Tensor.is_cuda, torch.Tensor.get_device = False, True, functools.partial(int, 0)


if __name__ == "__main__":
    build(sys.argv[1])

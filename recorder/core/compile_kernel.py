"""Compiles the CUDA kernel to the PTX that ships, with the NVRTC that comes with PyTorch. `make ptx` runs it."""

import hashlib
import re
from pathlib import Path

SOURCE = Path(__file__).parent / "src" / "cuda" / "kernel.cu"
PTX = SOURCE.with_suffix(".ptx")
# A driver refuses PTX of a newer version than its own, even if no newer instruction is in it. With this header,
# every driver from CUDA 11 on and every GPU from Pascal on takes it. The tests have ptxas confirm that.
HEADER = ".version 7.0\n.target sm_60\n"


def first_line() -> str:
    return f"// Made by `make ptx` from kernel.cu with the SHA-256 {hashlib.sha256(SOURCE.read_bytes()).hexdigest()}\n"


def compiled() -> str:
    import torch  # noqa: F401 - it loads NVRTC.
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], [])
    options = [b"--gpu-architecture=compute_75", b"--std=c++17"]
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS or log.strip(b"\0"):
        raise SystemExit(log.decode())
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    text = ptx.decode().rstrip("\0")
    body = text[text.index(".address_size") :]
    # That pragma is only a hint, and needs a newer version.
    return first_line() + HEADER + re.sub(r'^\s*(//.*|\.pragma "used_bytes_mask.*)?\n', "", body, flags=re.MULTILINE)


if __name__ == "__main__":
    PTX.write_text(compiled())

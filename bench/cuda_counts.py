"""What recording costs on CUDA, as far as that can be counted without a GPU. It fails if a target is missed.

GPT-2 trains on the CPU, with its tensors handed to the stand-in for the driver as if they were on a GPU. The counts do
not depend on the model's width, so it is narrow. The instructions are those that ptxas makes of the shipped PTX.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.

import torch
from transformers import GPT2Config, GPT2LMHeadModel

sys.path.append(str(Path(__file__).parent.parent / "tests" / "programs"))

import cuda_stand_in
import traintape
from traintape._measure import snapshots

MOST_OPS, MOST_CALLS, MOST_INSTRUCTIONS = 50, 3000, 16
# Enough for each dtype's first use, and for the numbers of some steps to have arrived.
WARM_UP_STEPS = 4


def python_calls(step: Callable[[], None]) -> int:
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    step()
    sys.setprofile(None)
    return events.count("call")


def torch_ops(step: Callable[[], None]) -> int:
    """Less those that other ops call. Unlike a dispatch mode, the profiler sees the recorder's ops too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    ops = [event for event in profile.events() if event.name.startswith("aten::")]
    return sum(not (op.cpu_parent and op.cpu_parent.name.startswith("aten::")) for op in ops)


def count_step(driver: cuda_stand_in.Driver, path: Path | None) -> tuple[int, int, int]:
    """A step's torch ops, Python calls and launches of the recorder's kernel."""
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_head=2, n_layer=12, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).bfloat16().train()
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        ids = torch.randint(64, (2, 8))
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    recording = traintape.record(model, optimizer, path, strict=True) if path else contextlib.nullcontext()
    with contextlib.redirect_stderr(None), recording:
        for _ in range(WARM_UP_STEPS):
            step()
        before = driver.count("cuLaunchKernel")
        calls = python_calls(step)
        launches = driver.count("cuLaunchKernel") - before
        return torch_ops(step), calls, launches


def count_instructions(architecture: str, folder: Path) -> tuple[float, set[str]]:
    """Of the loop over a bfloat16 tensor: its instructions for each element, and its kinds of loads.

    The count includes the instructions that only a strided tensor or a NaN would run.
    """
    tools, binary = cuda_stand_in.nvidia_tools() / "bin", folder / f"{architecture}.cubin"
    ptx = cuda_stand_in.KERNEL / "kernel.ptx"
    subprocess.run([tools / "ptxas", f"--gpu-name={architecture}", ptx, "-o", binary], check=True)
    listing = subprocess.run([tools / "nvdisasm", "-c", binary], check=True, capture_output=True, text=True).stdout
    entry = listing.partition("\n.text.read_tensors:")[2].partition("\n.text.")[0]
    labels, instructions, loops = {}, [], []
    for label, instruction in re.findall(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?) ;", entry, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (jump := re.search(r"BRA.*`\((\.L_\w+)\)", instruction)) and jump[1] in labels:
            loops.append("\n".join(instructions[labels[jump[1]] :]))
    # Only there is the upper one of two bfloat16 taken out of a word by this mask.
    loop = max((loop for loop in loops if "0xffff0000" in loop), key=len)
    loads = re.findall(r"\bLDG\S*", loop)
    return len(loop.splitlines()) / (8 * len(loads)), set(loads)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", type=Path, help="its library, if that has been built already")
    library, results = parser.parse_args().stand_in, []

    def show(line: str, is_met: bool) -> None:
        results.append(is_met)
        print(line + ("" if is_met else "  MISSED"))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        driver = cuda_stand_in.Driver(library or cuda_stand_in.build(folder / "driver.so"))
        driver.take_all_tensors()
        bare_ops, bare_calls, _ = count_step(driver, None)
        print(f"GPT-2 with 12 layers on CUDA: a bare step has {bare_ops} torch ops and {bare_calls} Python calls")
        for mode, free_bytes in (("kept", 1 << 40), ("borrowed", 0)):
            with mock.patch.object(snapshots, "free_bytes", lambda _, free=free_bytes: free):
                ops, calls, launches = count_step(driver, folder / f"{mode}.parquet")
            ops, calls = ops - bare_ops, calls - bare_calls
            added = f"{ops} torch ops (target {MOST_OPS}), {calls} Python calls (target {MOST_CALLS})"
            is_met = ops <= MOST_OPS and calls <= MOST_CALLS and launches > 0
            show(f"  with {mode} snapshots, recording adds {added} and {launches} launches", is_met)
        for architecture in ("sm_80", "sm_90"):
            count, loads = count_instructions(architecture, folder)
            are_wide = all(".128" in load for load in loads)
            found = f"{count:.1f} instructions an element (target {MOST_INSTRUCTIONS})"
            found += f", {'16-byte' if are_wide else 'narrow'} loads"
            show(f"bfloat16 on {architecture}: {found}", count <= MOST_INSTRUCTIONS and are_wide)
    return 0 if all(results) and not driver.breaches() else 1


if __name__ == "__main__":
    sys.exit(main())

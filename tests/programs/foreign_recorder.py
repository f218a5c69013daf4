"""A recorder for a network in NumPy, written from docs/format.md with pyarrow alone."""

import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("run", "phase", "optimizer", "kind", "name", "role", "detail")]
    + [(name, pa.int32()) for name in ("rank", "backward", "call", "index")]
    + [(name, pa.int64()) for name in ("step", "order", "pass", "numel", "nan_count", "inf_count", "zero_count")]
    + [(name, pa.float64()) for name in ("l2", "mean", "std", "min", "max", "mean_abs", "value")]
    + [(name, pa.binary()) for name in ("fingerprint", "samples")]
)


def fingerprint(words):
    x = words.astype(np.uint64) + np.arange(1, len(words) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ x >> np.uint64(31)).sum()


def fingerprints(tensor):
    samples = np.array([fingerprint(sample) for sample in tensor.view(f"u{tensor.itemsize}").reshape(len(tensor), -1)])
    return {"fingerprint": fingerprint(samples).astype("<u8").tobytes(), "samples": samples.astype("<u8").tobytes()}


def statistics(tensor):
    tensor = np.asarray(tensor, np.float64)
    counts = {"nan_count": np.isnan(tensor), "inf_count": np.isinf(tensor), "zero_count": tensor == 0}
    row = {"numel": tensor.size, **{name: int(hits.sum()) for name, hits in counts.items()}}
    if (finite := tensor[np.isfinite(tensor)]).size:
        row |= {"l2": np.linalg.norm(finite), "mean": finite.mean(), "std": finite.std(), "min": finite.min()}
        row |= {"max": finite.max(), "mean_abs": np.abs(finite).mean()}
    return row


class Tape:
    def __init__(self):
        self.rows, self.run, self.step, self.described = [], uuid.uuid4().hex, 0, set()
        self.add("run", "start", detail={"format": 1, "front_end": "numpy", "versions": {"numpy": np.__version__}})

    def add(self, kind, name, tensor=None, detail=None, **columns):
        row = {"run": self.run, "rank": 0, "step": self.step, "order": len(self.rows), "kind": kind, "name": name}
        row |= {} if tensor is None else statistics(tensor)
        self.rows.append(row | {"detail": detail and json.dumps(detail)} | columns)

    def number(self, kind, name, value, **columns):
        self.add(kind, name, value, value=float(value), **columns)

    def describe(self, role, name, tensor, index=0, **more):
        if (role, name, index) not in self.described:
            self.described.add((role, name, index))
            layout = {"shape": tensor.shape, "dtype": tensor.dtype.name, "device": "cpu"}
            self.add("tensor", name, detail=layout | more, role=role, call=0, index=index)

    def in_pass(self, kind, name, tensor=None, index=0, **columns):
        if kind in ("input", "output", "batch", "operand"):
            self.describe(kind, name, tensor, index)
        self.add(kind, name, tensor, phase="train", call=0, index=index, **{"pass": self.step}, **columns)

    def close(self, path):
        self.step -= 1
        self.add("run", "end", detail={"reason": "finished"})
        pq.write_table(pa.Table.from_pylist(self.rows, SCHEMA), path)


def train(path, images, labels, fault=None, steps=100, rate=0.3):
    chance, tape = np.random.default_rng(0), Tape()
    weights = {"hidden": chance.normal(0, 1 / 8, (32, 64)), "head": chance.normal(0, 1 / 6, (10, 32))}
    tape.add("optimizer", "SGD", detail={"class": "SGD", "groups": [{}]})
    for module, weight in weights.items():
        tape.add("module", module, detail={"class": "Linear"})
        holding = {"requires_grad": True, "optimizer": "SGD", "group": 0}
        tape.describe("weight", f"{module}.weight", weight, parameter=holding)
        tape.add("initial_weight", f"{module}.weight", weight)
    gradients = dict.fromkeys(weights, 0.0)

    def gradient_norm(name):
        norm = np.sqrt(sum(np.sum(np.square(gradient)) for gradient in gradients.values()))
        tape.number("signal", name, norm, backward=0, optimizer="SGD")

    for _ in range(steps):
        chosen = np.arange(32) if fault == "duplicate-batch" else chance.integers(len(images), size=32)
        inputs, targets = images[chosen], labels[chosen]
        if fault == "non-finite" and tape.step == 50:
            inputs[0, 0] = np.nan
        tape.in_pass("pass", "hidden", detail={"differentiable": True})
        tape.in_pass("batch", "inputs", inputs, **fingerprints(inputs))
        tape.in_pass("batch", "targets", targets, **fingerprints(targets))
        before = inputs @ weights["hidden"].T
        hidden = np.maximum(before, 0)
        logits = hidden @ weights["head"].T
        for module, given, returned in (("hidden", inputs, before), ("head", hidden, logits)):
            tape.in_pass("input", module, given)
            tape.in_pass("output", module, returned)
        shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        loss = -np.log(shares[np.arange(32), targets]).mean()
        tape.in_pass("operand", "cross_entropy", logits)
        tape.in_pass("operand", "cross_entropy", targets, index=1)
        tape.in_pass("criterion", "cross_entropy", loss, value=loss, detail={"reduction": "mean"})

        if fault != "stale-gradient":
            gradients = dict.fromkeys(weights, 0.0)
        tape.number("backward", "loss", loss, backward=0)
        gradient_norm("grad_before")
        at_logits = (shares - np.eye(10)[targets]) / 32
        at_hidden = at_logits @ weights["head"] * (before > 0)
        for module, given, at_output in (("head", hidden, at_logits), ("hidden", inputs, at_hidden)):
            tape.in_pass("grad_output", module, at_output)
            gradients[module] = gradients[module] + at_output.T @ given
        gradient_norm("grad_after")

        tape.number("scalar", "loss", loss)
        tape.number("scalar", "lr", rate, optimizer="SGD", index=0)
        for module, weight in weights.items():
            weights[module] = weight - rate * gradients[module]
            for kind, tensor in (("grad", gradients[module]), ("weight", weights[module])):
                tape.add(kind, f"{module}.weight", tensor, optimizer="SGD")
            tape.add("update", f"{module}.weight", weights[module] - weight, optimizer="SGD")
        tape.add("step", "SGD", optimizer="SGD")
        tape.step += 1
    tape.close(path)

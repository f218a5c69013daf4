"""Whether a loss reaches every trainable parameter."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from traintape._checks.comparison import on_host
from traintape._checks.result import CheckResult
from traintape._checks.sandbox import checkable, named_modules, sandbox
from traintape._inspect.graph import leaves_of, nodes_of
from traintape._inspect.naming import join, prefixed


def norm_of(gradient: Tensor | None) -> float | None:
    if gradient is None:
        return None
    values = gradient.coalesce() if gradient.is_sparse else gradient
    values = values if values.layout == torch.strided else values.values()
    return math.hypot(*(float(piece.norm()) for piece in on_host(values)))


def _gradients(loss: Tensor, parameters: list[Tensor]) -> Sequence[Tensor | None]:
    if not loss.requires_grad:
        return [None] * len(parameters)
    if not any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes_of([loss])):
        return torch.autograd.grad(loss, parameters, torch.ones_like(loss), retain_graph=True, allow_unused=True)
    # A reentrant checkpoint works only with a backward pass that fills `.grad`.
    before = {leaf: leaf.grad for leaf in (*parameters, *leaves_of([loss]))}
    try:
        for leaf in before:
            leaf.grad = None
        loss.backward(torch.ones_like(loss), retain_graph=True)
        return [parameter.grad for parameter in parameters]
    finally:
        for leaf, gradient in before.items():
            leaf.grad = gradient


def check_differentiable(loss: Tensor, model: Module | Sequence[Module] | Mapping[str, Module]) -> CheckResult:
    """Checks that every trainable parameter gets a gradient from `loss`.

    Call it before `loss.backward()`, which still works afterwards.

    Args:
        loss: What you would call `backward` on.
        model: A module, a list of them, or a dict that names them.

    Example:
        traintape.check_differentiable(criterion(model(images), labels), model).assert_passed()
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss is of type {type(loss).__name__}; give the tensor, before .item() or float()")
    models = [(prefix, checkable(module)) for prefix, module in prefixed(model)]
    named = [module for prefix, root in models for module in named_modules(root, prefix)]
    names: dict[Tensor, str] = {}
    for prefix, module in named:
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                names.setdefault(parameter, join(prefix, name))
    if not names:
        raise ValueError("the model has no trainable parameter; set requires_grad=True on those that should learn")
    try:
        with sandbox([root for _, root in models], loss, runs_forward=False):
            norms = dict(zip(names.values(), map(norm_of, _gradients(loss, list(names))), strict=True))
    except RuntimeError as error:
        if "a second time" in str(error):
            raise ValueError("the loss's graph has been freed; check it before loss.backward()") from None
        raise
    notes = [] if loss.requires_grad else ["the loss has no graph: it was detached, or computed under no_grad"]
    if earlier := sum(parameter.grad is not None and bool(norm_of(parameter.grad)) for parameter in names):
        notes.append(
            f"{earlier} of {len(names)} parameters had gradients already; those are kept, and not counted here"
        )
    rows: list[dict[str, str | float | None]] = [
        {"parameter": name, "gradient norm": norm} for name, norm in norms.items()
    ]
    return CheckResult("check_differentiable", rows, [name for name, norm in norms.items() if norm is None], notes)

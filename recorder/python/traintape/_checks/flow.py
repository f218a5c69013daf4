"""How far back from a model's output the gradient comes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from traintape._checks.differentiable import norm_of
from traintape._checks.result import CheckResult, shown
from traintape._checks.sandbox import (
    Arguments,
    CannotCheck,
    as_arguments,
    checkable,
    ignore_the_batch,
    named_modules,
    sandbox,
    watch_outputs,
)
from traintape._inspect.nested import named_tensors, replaced, tensors_in


def _memory(tensor: Tensor) -> int:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


class _Uses(TorchDispatchMode):
    """Notes the memory that was computed with. Unlike the graph, it sees past `detach`, and so
    tells an intermediate result that was cut off from a second head."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.used: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        made = {_memory(tensor) for tensor in tensors_in(result) if tensor.is_floating_point()}
        if made and not op.is_view:
            self.used = (self.used | {_memory(tensor) for tensor in tensors_in(args)}) - made
        return result


@dataclass
class _Gradient:
    """The norm of what has arrived at some tensors."""

    norm: float | None = None

    def watch(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor.register_hook(self._add)
        return tensor

    def watch_copy(self, tensor: Tensor) -> Tensor:
        # A hook on a view misses the gradient once the view is changed in place.
        return self.watch(tensor.clone() if tensor._is_view() and tensor.requires_grad else tensor)

    def _add(self, gradient: Tensor | None) -> None:
        if (norm := norm_of(gradient)) is not None:
            self.norm = math.hypot(self.norm or 0, norm)

    @property
    def flows(self) -> bool:
        return self.norm is not None and 0 < self.norm < math.inf


def _backward(outputs: list[Tensor]) -> None:
    """With random weights, since a plain sum has no gradient behind a softmax or a norm layer."""
    roots, generator = [output for output in outputs if output.requires_grad], torch.Generator().manual_seed(0)
    weights = [
        torch.randn(root.shape, generator=generator).to(root) if root.dim() else torch.ones_like(root) for root in roots
    ]
    if roots:
        torch.autograd.backward(roots, weights)


def _watch_parameters(model: Module) -> dict[str, list[_Gradient]]:
    """Within a sandbox. Each gradient is freed once its norm is known."""
    watched = {tensor: _Gradient() for tensor in model.parameters() if tensor.requires_grad}
    for tensor, gradient in watched.items():
        gradient.watch(tensor).register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    return {
        name: [watched[tensor] for tensor in module.parameters(recurse=False) if tensor.requires_grad]
        for name, module in named_modules(model)
    }


def check(model: Module, arguments: Arguments) -> CheckResult:
    model = checkable(model)
    at_modules: dict[str, _Gradient] = {}
    at_inputs = {
        name: _Gradient()
        for name, tensor in named_tensors(arguments[0] + (arguments[1],), "input")
        if tensor.is_floating_point()
    }
    waiting, uses = iter(at_inputs.values()), _Uses()

    def watch_input(tensor: Tensor) -> Tensor:
        return (
            next(waiting).watch(tensor.detach().clone().requires_grad_()).clone()
            if tensor.is_floating_point()
            else tensor
        )

    def watch_output(name: str, _: Any, output: Any) -> Any:
        gradient = (
            at_modules.setdefault(name, _Gradient()) if any(map(torch.is_floating_point, tensors_in(output))) else None
        )
        return replaced(output, gradient.watch_copy) if gradient else output

    with sandbox([model], arguments), torch.enable_grad():
        ignore_the_batch(model, lambda module: isinstance(module, nn.SyncBatchNorm))
        watch_outputs(model, watch_output)
        args, kwargs = replaced(arguments, watch_input)
        with uses:
            output = model(*args, **kwargs)
        returned = {name: tensor for name, tensor in named_tensors(output, "output") if tensor.is_floating_point()}
        if not returned:
            raise CannotCheck("the model returns no float tensor; return its logits or its loss, not a prediction")
        inner = {name: _Gradient() for name, tensor in returned.items() if _memory(tensor) in uses.used}
        if len(inner) == len(returned):
            inner.pop(next(iter(returned)))
        for name, gradient in inner.items():
            gradient.watch(returned[name])
        own = _watch_parameters(model)
        _backward([tensor for name, tensor in returned.items() if name not in inner])
    return _result(at_modules, at_inputs | inner, own)


def _result(
    at_modules: dict[str, _Gradient], at_tensors: dict[str, _Gradient], own: dict[str, list[_Gradient]]
) -> CheckResult:
    def parameters_norm(name: str) -> str | float | None:
        norms = [gradient.norm for gradient in own.get(name, []) if gradient.norm is not None]
        return math.hypot(*norms) if norms else None if own.get(name) else ""

    rows: list[dict[str, str | float | None]] = [
        {"at": name, "gradient norm": gradient.norm, "of its parameters": ""} for name, gradient in at_tensors.items()
    ]
    rows += [
        {"at": shown(name), "gradient norm": gradient.norm, "of its parameters": parameters_norm(name)}
        for name, gradient in at_modules.items()
    ]
    starved = [name for name in at_modules if parameters_norm(name) is None]
    unreached = [name for name, gradient in at_tensors.items() if not gradient.flows]
    modules, notes = starved[::-1], [f"no finite, non-zero gradient reaches {name}" for name in unreached]
    order = list(at_modules)
    blocked = [name for name in order if not at_modules[name].flows and (unreached or at_modules[name].norm is None)]
    if blocked and (starved or unreached):
        after = order[order.index(blocked[-1]) + 1 :][:1]
        place = (
            f"between {shown(blocked[-1])} and {shown(after[0])}"
            if after and after[0]
            else f"after {shown(blocked[-1])}"
        )
        modules, notes = list(dict.fromkeys([blocked[-1], *modules])), [f"the gradient stops {place}", *notes]
    return CheckResult("check_gradient_flow", rows, [*map(shown, modules), *unreached], notes, modules)


def check_gradient_flow(model: Module, inputs: Any) -> CheckResult:
    """Checks that a gradient comes back from the model's outputs to every trainable module that
    runs, to every float input, and to every intermediate tensor that the model returns.

    Args:
        model: The module to call.
        inputs: A tensor, or a tuple or dict of the arguments of `forward`, nested as it needs.
    """
    return check(model, as_arguments(checkable(model), inputs))

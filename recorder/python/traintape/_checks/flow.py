"""How far back from a model's output the gradient reaches."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from traintape._checks.differentiable import norm_of
from traintape._checks.measurements import Gradients, ModuleGradient, TensorGradient, judge
from traintape._checks.result import CheckResult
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


def _backward(outputs: list[Tensor]) -> None:
    """With random weights, since a plain sum has no gradient behind a softmax or a norm layer."""
    roots, generator = [output for output in outputs if output.requires_grad], torch.Generator().manual_seed(0)
    weights = [
        torch.randn(root.shape, generator=generator).to(root) if root.dim() else torch.ones_like(root) for root in roots
    ]
    if roots:
        torch.autograd.backward(roots, weights)


def _watch_parameters(model: Module, prefix: str) -> dict[str, list[_Gradient]]:
    """Within a sandbox. Each gradient is freed once its norm is known."""
    watched = {tensor: _Gradient() for tensor in model.parameters() if tensor.requires_grad}
    for tensor, gradient in watched.items():
        gradient.watch(tensor).register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    return {
        name: [watched[tensor] for tensor in module.parameters(recurse=False) if tensor.requires_grad]
        for name, module in named_modules(model, prefix)
    }


def measure(model: Module, arguments: Arguments, prefix: str = "") -> Gradients:
    """`prefix` is the model's own name in the trace."""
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
        watch_outputs(model, prefix, watch_output)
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
        own = _watch_parameters(model, prefix)
        _backward([tensor for name, tensor in returned.items() if name not in inner])
    tensors: list[TensorGradient] = [{"name": name, "norm": at.norm} for name, at in (at_inputs | inner).items()]
    return {"tensors": tensors, "modules": [_of_module(name, at, own.get(name, [])) for name, at in at_modules.items()]}


def _of_module(name: str, at_output: _Gradient, at_parameters: list[_Gradient]) -> ModuleGradient:
    norms = [gradient.norm for gradient in at_parameters if gradient.norm is not None]
    together = math.hypot(*norms) if norms else None
    return {"name": name, "norm": at_output.norm, "is_trainable": bool(at_parameters), "parameters_norm": together}


def _table(gradients: Gradients) -> list[dict[str, str | float | None]]:
    lines: list[tuple[str, float | None, str | float | None]] = [
        *((tensor["name"], tensor["norm"], "") for tensor in gradients["tensors"]),
        *(
            (module["name"] or "(model)", module["norm"], module["parameters_norm"] if module["is_trainable"] else "")
            for module in gradients["modules"]
        ),
    ]
    return [{"at": name, "gradient norm": norm, "of its parameters": own} for name, norm, own in lines]


def check_gradient_flow(model: Module, inputs: Any) -> CheckResult:
    """Checks that a gradient comes back from the model's outputs to every trainable module that
    runs, to every float input, and to every intermediate tensor that the model returns.

    Args:
        model: The module to call.
        inputs: A tensor, or a tuple or dict of the arguments of `forward`, nested as it needs.

    Example:
        traintape.check_gradient_flow(model, images).assert_passed()
    """
    gradients = measure(model, as_arguments(checkable(model), inputs))
    return CheckResult("check_gradient_flow", _table(gradients), *judge({"gradients": gradients}))

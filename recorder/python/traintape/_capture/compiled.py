"""The source of events for compiled graphs, in which no hook fires."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from traintape import _torch
from traintape._capture.calls import EagerCalls
from traintape._capture.losses import Losses
from traintape._capture.models import Layer
from traintape._capture.passes import COMPILED, enter_pass
from traintape._capture.taps import Taps
from traintape._compiled import dynamo, taps
from traintape._compiled.layers import Kind
from traintape._compiled.names import LayerNames
from traintape._compiled.plan import Plan, plan_for
from traintape._compiled.run import SOME_LAYERS, Gradients, GraphRun
from traintape._inspect.graph import has_compiled_node, is_compiled_node
from traintape._inspect.objects import is_tensor, is_training
from traintape._native import Pass, Tap
from traintape._runtime.context import Context
from traintape._runtime.events import (
    BackwardBegan,
    BackwardEnded,
    CompiledModuleRan,
    ForwardEnded,
    InputsSeen,
    ModelAboutToRun,
    ModelsChanged,
    OutermostGraphStarting,
    ParametersScanned,
)
from traintape._runtime.observers import Observer, on
from traintape._runtime.patches import Undo

_COMPILED_EARLIER = (
    "layers inside a graph that was compiled before recording began are not recorded; "
    "start recording before the first compiled call, or call torch.compiler.reset() before you start"
)


class CompiledGraphs(Observer):
    def __init__(self, context: Context, calls: EagerCalls, taps: Taps, losses: Losses) -> None:
        super().__init__(context)
        self._calls, self._taps, self._names = calls, taps, LayerNames(context.models)
        self._loss_calls = losses.calls
        self._metadata_key = f"traintape gradients {id(self)}"
        self._on_gradient = self._guarded(self._take_gradient)
        #: Those that an autograd graph still holds.
        self._awaiting: weakref.WeakSet[Gradients] = weakref.WeakSet()
        self._backward_passes = 0
        self._has_seen_layers = False
        self.listen(ForwardEnded, _torch.has_compiled())

    def install(self) -> list[Undo]:
        return [dynamo.subscribe(self), functools.partial(self._listen_for_gradients, False), self._names.forget]

    def _guarded(self, observer: Callable[..., object], *arguments: Any) -> Callable[..., object]:
        run: Callable[..., object] = self.guard.run
        return functools.partial(run, observer, *arguments)

    def absorbs(self, error: Exception) -> bool:
        return self.guard.absorbs(plan_for, error)

    @on(ModelsChanged, ParametersScanned)
    def _forget_names(self, _: ModelsChanged | ParametersScanned) -> None:
        self._names.forget()

    @on(ForwardEnded)
    def _look_for_earlier_graph(self, event: ForwardEnded) -> None:
        """Such a graph has no plan. To compile it again might specialize it otherwise, and so change the bits."""
        self.listen(ForwardEnded, False)
        if not self._has_seen_layers and has_compiled_node(event.roots):
            self.guard.unseen("activations", _COMPILED_EARLIER)

    def begin(self, plan: Plan, inputs: Sequence[Any]) -> dynamo.Run | None:
        return self.guard.run(self._begin, plan, inputs)

    def _begin(self, plan: Plan, inputs: Sequence[Any]) -> dynamo.Run | None:
        caller, is_recomputed = self._calls.innermost(), _torch.is_in_backward()
        is_differentiable = torch.is_grad_enabled() and plan.allows_gradients
        self._has_seen_layers |= bool(plan.layers)
        layers: list[Layer | None] = []
        if caller is not None:
            pass_: Pass | None = caller.pass_
            if plan.layers and not is_recomputed and not caller.layer.is_compiled:
                self._note_modes(caller.pass_, caller.module)
            if not (caller.pass_.is_detailed or plan.losses):
                return None
            if caller.pass_.is_detailed:
                layers = self._names.layers(plan.layers, inputs)
        else:
            if plan.layers and not is_recomputed:
                self.emit(OutermostGraphStarting)
            layers = self._names.layers(plan.layers, inputs)
            if any(layers) and not is_recomputed:
                pass_ = self._enter_pass(plan, layers, inputs, is_differentiable)
            else:
                pass_ = self.core.current_pass(is_differentiable) if self.threads.has_current() else None
        if pass_ is None:
            return None
        run = GraphRun(self.context, plan, pass_, inputs, is_recomputed)
        if pass_.is_detailed and (caller or any(layers)):
            self.guard.unseen("activations", COMPILED)
            if plan.misses_a_layer:
                self.guard.unseen("activations", SOME_LAYERS)
            # A layer that is compiled by itself has been seen by its hooks.
            own_name = caller.layer.name if caller else None
            for number, layer in enumerate(layers):
                is_wanted = layer and (layer.is_selected or plan.layers[number].kind is Kind.EMBEDDING)
                if layer and is_wanted and layer.name != own_name:
                    run.expect(number, layer)
        on_product = self._guarded(run.take_product) if run.wants_products() else None
        is_outermost = caller is None and any(layers)
        earlier = _nodes_of(inputs) if run.gradients.awaited else set()
        before = (earlier, self._loss_calls[get_ident()], pass_ if is_outermost else None)
        return dynamo.Run(on_product, self._guarded(self._end, run, *before))

    def _enter_pass(
        self, plan: Plan, layers: list[Layer | None], inputs: Sequence[Any], is_differentiable: bool
    ) -> Pass | None:
        """Stands in for the model's own call, which the compiler has traced away."""
        if not self.threads.join(lambda: any(inputs[layer.parameter].requires_grad for layer in plan.layers)):
            return None
        root = self.models.root_of(next(filter(None, layers)))
        model = root.module() if root else None
        given = [inputs[position] for position in plan.model_inputs]
        is_chained = not all(tensor.is_leaf for tensor in given)
        if root is not None:
            self.trainers.note_call(root, is_differentiable, is_chained)
        self.emit(ModelAboutToRun, is_differentiable)
        pass_, begins = enter_pass(
            self.context, root, is_differentiable, model is None or is_training(model), is_chained
        )
        if begins:
            self.emit(InputsSeen, pass_, given, None, [])
            if model is not None:
                self._note_modes(pass_, model)
        return pass_

    def _note_modes(self, pass_: Pass, module: Module) -> None:
        if pass_.is_detailed or not pass_.is_differentiable:
            self.emit(CompiledModuleRan, pass_, module)

    def _end(self, run: GraphRun, earlier: set[Any], loss_calls: int, entered: Pass | None, outputs: Any) -> None:
        computed = [value for value in outputs if is_tensor(value) and value.grad_fn is not None]
        if entered is not None:
            # A gradient that reaches the pass makes it a training pass, even if its tensors are not recorded.
            for tensor in computed:
                self._taps.attach(tensor, Tap(entered))
        if run.gradients.awaited:
            for node in _compiled_nodes(computed, earlier):
                node.metadata[self._metadata_key] = run.gradients
                self._awaiting.add(run.gradients)
            self._listen_for_gradients(bool(self._backward_passes))  # A checkpoint may be recomputing the graph.
        run.report_missing_layers()
        # A backend that runs the graph as it is has called the loss functions themselves.
        if self._loss_calls[get_ident()] == loss_calls:
            run.record_losses(outputs)

    @on(BackwardBegan, BackwardEnded)
    def _count_backward_passes(self, event: BackwardBegan | BackwardEnded) -> None:
        """Gradients are taken only in the program's own backward passes, and not in a gradient penalty's."""
        self._backward_passes = max(0, self._backward_passes + (1 if type(event) is BackwardBegan else -1))
        self._listen_for_gradients(bool(self._backward_passes and self._awaiting))

    def _listen_for_gradients(self, is_listening: bool) -> None:
        if is_listening and self._on_gradient not in taps.backward:
            taps.backward.append(self._on_gradient)
        elif not is_listening and self._on_gradient in taps.backward:
            taps.backward.remove(self._on_gradient)

    def _take_gradient(self, number: int, tensor: Tensor) -> None:
        node = _torch.current_node()
        if node is not None and (gradients := node.metadata.get(self._metadata_key)):
            gradients.take(number, tensor)


def _nodes_of(inputs: Sequence[Any]) -> set[Any]:
    """Taken before the call, since a graph that changes an input in place gives it, and its base, another node."""
    computed = [value for value in inputs if is_tensor(value) and not value.is_leaf]
    return {tensor.grad_fn for value in computed for tensor in (value, value._base) if tensor is not None}


def _compiled_nodes(outputs: list[Tensor], earlier: set[Any]) -> Iterator[Any]:
    """The autograd nodes that a call of a graph has made. Under DDP, there is one for each bucket."""
    seen, waiting = set(earlier), [tensor.grad_fn for tensor in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [operand for operand, _ in node.next_functions]
            if is_compiled_node(node):
                yield node

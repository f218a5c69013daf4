"""DeepSpeed. Its optimizers keep flat master copies of the parameters, and step them one after another.

The weights and updates that are recorded are those of the master copies. A gradient is read from its master copy
just before that one steps, since it exists only then. DeepSpeed has unscaled and clipped it by that time.
"""

import functools
import operator
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from traintape import _torch
from traintape._capture import global_hooks
from traintape._capture.optimizers import held_by
from traintape._inspect.objects import attributes, members, modules_in, stored
from traintape._inspect.wrappers import unwrapped, wrapper_of
from traintape._integrations import Integration, ModuleWrapper, register
from traintape._integrations._parts import Part, PartSource, Placement, Stretch, unknown
from traintape._native import Signal, read_number
from traintape._runtime.context import Context
from traintape._runtime.events import (
    BackwardPlanned,
    GradientsClipping,
    InputsReceived,
    LossScaled,
    OptimizerStepped,
    OutermostCallStarting,
    PieceStepping,
    SplitStepBegan,
    SplitStepEnded,
)
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.patches import CallsByThread, Undo, Wrapper, wrap_once_imported

UNCLIPPED_NORM = Signal("unclipped_norm")

_STAGE_3, _UNFUSED = "DeepSpeedZeroOptimizer_Stage3", "FP16_UnfusedOptimizer"
#: For each other optimizer: its lists of each group's parameters, of their flat buffers and of the master copies.
_FLAT_LISTS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}

#: A parameter of the model, its stretch, its optimizer's group, and the attribute and indices of its master copy.
_Mastered = tuple[Tensor, Stretch, int, tuple[Any, ...]]


def _wrapping_optimizer(engine: Any) -> Any:
    """None if the engine steps a plain optimizer on the model's own parameters, or none at all."""
    optimizer = stored(engine, "optimizer")
    return optimizer if issubclass(type(stored(optimizer, "optimizer")), Optimizer) else None


def _shard_in(group: Any) -> int | None:
    return dist.get_rank(group) if dist.get_world_size(group) > 1 else None


def _in_flat_groups(optimizer: Any, lists: tuple[str, str, str]) -> Iterator[_Mastered]:
    """The parameters are views of a flat buffer, of which each rank's master copy covers an equal stretch."""
    groups, buffers, masters = (attributes(optimizer)[name] for name in lists)
    ranks = stored(optimizer, "real_dp_process_group")
    for number, (parameters, buffer, master) in enumerate(zip(groups, buffers, masters, strict=True)):
        shard = _shard_in(ranks[number]) if ranks else None
        first = buffer.storage_offset() + (shard or 0) * master.numel()
        for own in parameters:
            stretch = Stretch.within(own.shape, shard, own.storage_offset() - first, master.numel())
            yield own, stretch, number, (lists[2], number)


def _partition(parameter: Any, start: int) -> Stretch:
    """ZeRO 3 splits each parameter by itself, and pads the last parts."""
    shard, size = _shard_in(parameter.ds_process_group), parameter.ds_tensor.ds_numel
    count = Stretch.within(parameter.ds_shape, shard, -(shard or 0) * size, size).count
    return Stretch(tuple(parameter.ds_shape), shard, start, count)


def _mastered(optimizer: Any) -> Iterator[_Mastered]:
    kind = type(optimizer).__name__
    if kind == _STAGE_3 and not optimizer.swap_optimizer:
        for number, parameters in enumerate(optimizer.fp16_groups):
            start, path = 0, ("fp32_partitioned_groups_flat", number)
            for own in parameters:
                yield own, _partition(own, start), optimizer.sub_group_to_group_id[number], path
                start += own.ds_tensor.ds_numel
    elif kind == _UNFUSED:
        for number, parameters in enumerate(optimizer.fp16_groups):
            for at, own in enumerate(parameters):
                yield own, Stretch(tuple(own.shape), None, 0, own.numel()), number, ("fp32_groups", number, at)
    else:
        yield from _in_flat_groups(optimizer, _FLAT_LISTS[kind])


def _master(link: weakref.ref[Any], path: tuple[Any, ...]) -> Tensor | None:
    if (optimizer := link()) is None:
        return None
    found: Any = attributes(optimizer)
    master: Tensor = functools.reduce(operator.getitem, path, found)
    return master


def _parameter(owner: weakref.ref[Any], name: str) -> Any:
    """By way of `members`, since indexing the module's parameters would gather it."""
    return None if (module := owner()) is None else dict(members(module, "_parameters")).get(name)


def _own_partition(owner: weakref.ref[Any], name: str) -> Tensor | None:
    partition: Tensor | None = stored(_parameter(owner, name), "ds_tensor")
    return partition


def _own_gradient(owner: weakref.ref[Any], name: str, stretch: Stretch) -> Tensor | None:
    """ZeRO 3 leaves the gradient of a parameter that no optimizer holds whole."""
    parameter = _parameter(owner, name)
    if parameter is None or parameter.grad is None:
        return None
    return stretch.cut(parameter.grad, (stretch.shard or 0) * parameter.ds_tensor.ds_numel)


class DeepSpeedParameters(PartSource):
    library = "DeepSpeed"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        #: The ids of the master copies that are about to step.
        self.stepping: set[int] = set()
        #: The parts in each group, by the id of the optimizer that DeepSpeed wraps.
        self._groups: dict[int, dict[int, list[Tensor]]] = {}

    def _gradient(self, link: weakref.ref[Any], path: tuple[Any, ...], stretch: Stretch) -> Tensor | None:
        master = _master(link, path)
        if master is None or id(master) not in self.stepping or master.grad is None:
            return unknown()
        return stretch.cut(master.grad)

    def place(self, wrapper: Any, parts: dict[object, Part]) -> Iterator[Placement]:
        if (optimizer := _wrapping_optimizer(wrapper)) is not None:
            self.shows_backward_gradients = False
            link = weakref.ref(optimizer)
            groups = self._groups[id(optimizer.optimizer)] = {}
            for parameter, stretch, group, path in _mastered(optimizer):
                if id(parameter) not in parts:
                    gradient = functools.partial(self._gradient, link, path, stretch)
                    parts[id(parameter)] = Part.of(stretch, functools.partial(_master, link, path), gradient)
                groups.setdefault(group, []).append(parts[id(parameter)])
        seen = set()
        for module in modules_in(unwrapped(wrapper)):
            for name, parameter in members(module, "_parameters"):
                if id(parameter) not in parts and "ds_tensor" in attributes(parameter):
                    owner, stretch = weakref.ref(module), _partition(parameter, 0)
                    gradient = functools.partial(_own_gradient, owner, name, stretch)
                    parts[id(parameter)] = Part.of(stretch, functools.partial(_own_partition, owner, name), gradient)
                if id(parameter) in parts and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield Placement(parts[id(parameter)], id(module), name, id(parameter), parameter.requires_grad)

    def groups(self, optimizer: Optimizer) -> list[list[Tensor]]:
        if not self.placements or (groups := self._groups.get(id(optimizer))) is None:
            return super().groups(optimizer)
        return [groups.get(number, []) for number in range(max(groups, default=-1) + 1)]

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...]:
        """Even without ZeRO, the engine reduces all gradients in buffers."""
        return parameter.stretch.whole_shape if type(parameter) is Part else tuple(parameter.shape)

    def begin_piece(self, optimizer: Optimizer) -> set[int]:
        """Makes the gradients readable that the optimizer holds now, and returns the ids of their parts."""
        self.stepping = set(map(id, held_by(optimizer)))
        return {id(own.part) for own in self.placements if id(own.part.find_buffer()) in self.stepping}


def _loss_scale(optimizer: Any) -> float | None:
    """None also for a scale of 1 that never changes, as with bfloat16."""
    if stored(optimizer, "custom_loss_scaler"):
        scale = stored(optimizer, "external_loss_scale")
    else:
        scaler = stored(optimizer, "loss_scaler", stored(optimizer, "loss_scale_config", optimizer))
        scale = stored(scaler, "cur_scale")
        if scale == 1 and not stored(scaler, "dynamic"):
            return None
    return float(scale) if type(scale) in (int, float) else None


class DeepSpeedCalls(Subscriber):
    """Follows the engine's backward passes and steps."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        #: By thread: the engine within its `backward`, its pipeline's schedule or its step, and the scaler within
        #: its `backward`.
        self._in_backward = CallsByThread()
        self._in_schedule = CallsByThread()
        self._in_step = CallsByThread()
        self._scaling = CallsByThread()
        #: The micro-batches in a step of the engine that was called last, until that step ends.
        self._micro_batches = 1
        #: The loss scale as the latest step began.
        self._scale_of_step = 1.0
        self.listen_to_all(False)

    def install(self) -> list[Undo]:
        wrappers = {
            "engine:DeepSpeedEngine.backward": self._in_backward.noting,
            "engine:DeepSpeedEngine._take_model_step": self._step,
            "pipe.engine:PipelineEngine._exec_schedule": self._in_schedule.noting,
            "base_optimizer:ZeROOptimizer.scale_if_loss": self._scale,
            # Earlier versions scale the loss and call its `backward` in one method.
            "fp16.loss_scaler:LossScalerBase.backward": self._scaling.noting,
            "fp16.fused_optimizer:FP16_Optimizer.backward": self._scaling.noting,
            "fp16.unfused_optimizer:FP16_UnfusedOptimizer.backward": self._scaling.noting,
        }
        return wrap_once_imported("deepspeed.runtime", wrappers, self.listen_to_all)

    def _is_recorded(self, engine: Any) -> bool:
        """It also introduces an engine that is never called itself, as a pipeline's is not."""
        if id(engine) not in self.models.layers and id(unwrapped(engine)) in self.models.layers:
            self.models.identify(engine, None)
        return id(engine) in self.models.layers

    @on(OutermostCallStarting)
    def _before_call(self, event: OutermostCallStarting) -> None:
        if (engine := self._in_schedule.current()) is not None:
            if event.module is stored(engine, "module") and self._is_recorded(engine):
                self.core.end_pass()  # No loss ends the passes of an earlier stage.
                if engine.stage_id > 0:
                    self.emit(InputsReceived)
        elif wrapper_of(event.module) is _ENGINE and _wrapping_optimizer(event.module) is not None:
            self._micro_batches = stored(stored(event.module, "_config"), "gradient_accumulation_steps", 1)

    def _scale(self, scale: Wrapper, optimizer: Any, loss: Any) -> Any:
        scaled = scale(optimizer, loss)
        if scaled is not loss and self.threads.has_current() and (factor := _loss_scale(optimizer)) is not None:
            self.emit(LossScaled, loss, scaled, factor)
        return scaled

    @on(BackwardPlanned)
    def _plan(self, event: BackwardPlanned) -> None:
        plan = event.plan
        if (scaler := self._scaling.current()) is not None:
            plan.loss_scale = _loss_scale(scaler)
        if self._in_backward.current() is not None:
            return
        if (engine := self._in_schedule.current()) is not None:
            plan.has_loss, plan.loss_scale = False, _loss_scale(stored(engine, "optimizer"))
        elif self._micro_batches > 1:
            # If the program calls `loss.backward()` itself, the engine divides the gradient at its output.
            plan.averaged_over = self._micro_batches

    def _step(self, step: Wrapper, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.guard.run(self._begin_step, engine):
            return step(engine, *args, **kwargs)
        return self._in_step.noting(self._step_in_pieces, engine, step, *args, **kwargs)

    def _step_in_pieces(self, engine: Any, step: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        has_raised, unsubscribe = True, global_hooks.steps.subscribe(self.guard(self._before_piece))
        try:
            result = step(engine, *args, **kwargs)
            has_raised = False
            return result
        finally:
            unsubscribe()
            self.emit(SplitStepEnded, has_raised)

    def _begin_step(self, engine: Any) -> bool:
        """Whether it is a split step of this recording."""
        if not self._is_recorded(engine):
            return False
        if threshold := stored(stored(engine, "_config"), "gradient_clipping"):
            self.emit(GradientsClipping, threshold)
        source, optimizer = self.context.parameters.source, _wrapping_optimizer(engine)
        if optimizer is None or not isinstance(source, DeepSpeedParameters):
            return False
        self._micro_batches, self._scale_of_step = 1, _loss_scale(optimizer) or 1.0
        self.emit(SplitStepBegan, optimizer.optimizer)
        return True

    def _before_piece(self, optimizer: Optimizer, _: Any, kwargs: dict[str, Any]) -> None:
        source = self.context.parameters.source
        if self._in_step.current() is not None and isinstance(source, DeepSpeedParameters):
            # The CPU's Adam may be left to unscale and clip the gradients, by multiplying them with this.
            factor = kwargs.get("grad_scale")
            self.emit(PieceStepping, source.begin_piece(optimizer), read_number(1 / factor) if factor else None)
            source.stepping = set()

    @on(OptimizerStepped)
    def _record_unclipped_norm(self, event: OptimizerStepped) -> None:
        optimizer = _wrapping_optimizer(self._in_step.current())
        norm = stored(optimizer, "_global_grad_norm")
        if norm is not None and not stored(optimizer, "overflow"):
            with _torch.unobserved():
                norm = norm / self._scale_of_step if type(optimizer).__name__ == _UNFUSED else norm
            self.record(UNCLIPPED_NORM, event, self.meter.number(norm))


_ENGINE = ModuleWrapper("module", parameter_source=DeepSpeedParameters)

register(
    Integration(
        module_wrappers={"*.DeepSpeedEngine": _ENGINE},
        optimizer_wrappers={"deepspeed.runtime.*Optimizer*": "optimizer"},
        is_sharded=lambda module: any("ds_tensor" in attributes(own) for _, own in members(module, "_parameters")),
        optimizer_families={"deepspeed.ops.*Adam": "adam", "deepspeed.ops.*Lion": "lion"},
    )
)

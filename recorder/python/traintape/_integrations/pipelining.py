"""`torch.distributed.pipelining`, which runs each stage of a model on one micro-batch after another."""

from typing import Any

from traintape._inspect.objects import stored
from traintape._native import Signal, read_number
from traintape._runtime.context import Context
from traintape._runtime.events import BackwardPlanned, BatchCut, InputsReceived, PassBegan
from traintape._runtime.guard import paused
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.patches import CallsByThread, Undo, Wrapper, wrap_once_imported

PIPELINE_STAGE = Signal("pipeline_stage")


class Pipelines(Subscriber):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        #: By thread: the schedule that runs, the stage in its forward pass, and the stage in its backward pass.
        self._schedules, self._forward, self._backward = CallsByThread(), CallsByThread(), CallsByThread()
        self.listen_to_all(False)

    def install(self) -> list[Undo]:
        wrappers = {
            "schedules:PipelineScheduleSingle.step": self._schedules.noting,
            "schedules:PipelineScheduleMulti.step": self._schedules.noting,
            "schedules:PipelineScheduleSingle._initialize_stage": _trial,
            "schedules:PipelineScheduleMulti._initialize_stages": _trial,
            "stage:_PipelineStageBase.forward_one_chunk": self._run_forward,
            "stage:_PipelineStageBase.backward_maybe_with_nosync": self._backward.noting,
        }
        return wrap_once_imported("torch.distributed.pipelining", wrappers, self.listen_to_all)

    def _run_forward(self, forward: Wrapper, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.threads.has_current():
            self.guard.run(self._begin_micro_batch, stage)
        return self._forward.noting(forward, stage, *args, **kwargs)

    def _begin_micro_batch(self, stage: Any) -> None:
        self.core.end_pass()  # No loss ends the passes of an earlier stage.
        if not stage.is_first:
            self.emit(InputsReceived)
        if stored(self._schedules.current(), "_n_microbatches", 1) > 1:
            self.emit(BatchCut)

    @on(PassBegan)
    def _record_stage(self, event: PassBegan) -> None:
        if (stage := self._forward.current()) is not None:
            self.record(PIPELINE_STAGE, event, read_number(stage.stage_index))

    @on(BackwardPlanned)
    def _plan(self, event: BackwardPlanned) -> None:
        if (stage := self._backward.current()) is not None:
            plan, schedule = event.plan, self._schedules.current()
            plan.is_stage, plan.has_loss = True, stage.is_last
            # Without `scale_grads`, the micro-batches' losses are meant to be added up.
            if stored(schedule, "scale_grads"):
                plan.averaged_over, plan.is_averaged_later = schedule._n_microbatches, True


def _trial(initialize: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Before their first step, the stages run once on made-up tensors to learn each other's shapes."""
    with paused():
        return initialize(*args, **kwargs)

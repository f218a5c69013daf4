"""Lightning, which is published under two names."""

from typing import Any

from traintape._inspect.objects import is_tensor, stored
from traintape._integrations import Integration, LogMethod, TrainerStart, register
from traintape._integrations._callback import Callback
from traintape._runtime.context import Context
from traintape._runtime.events import ScalarLogged
from traintape._runtime.observers import Subscriber
from traintape._runtime.patches import CallsByThread, Undo, Wrapper, wrap_once_imported
from traintape._runtime.threads import current_thread_with_parent

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class LightningCallback(Callback):
    """Records Lightning's `Trainer.fit`. The trace's steps count on from the trainer's `global_step`.

    Args:
        path: Where to write the trace.
        **options: The options of `traintape.record`.

    Example:
        >>> trainer = lightning.Trainer(callbacks=[traintape.LightningCallback("trace.parquet")])
        >>> trainer.fit(model, loader)
    """

    _library_bases = tuple(f"{package}.Callback" for package in _PACKAGES)
    #: Lightning counts each optimizer's step, and a trace counts one for those that step together.
    _steps_shared = 0
    _stepped: tuple[int, ...] = ()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._steps_shared = min(self._steps_shared, trainer.global_step)
        self._start(trainer.strategy.model, trainer.optimizers or None, trainer.global_step - self._steps_shared)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._stepped = ()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        earlier = () if id(optimizer) in self._stepped else self._stepped
        self._steps_shared += bool(earlier)
        self._stepped = (*earlier, id(optimizer))

    def state_dict(self) -> dict[str, int]:
        """Empty for most runs, so that their checkpoints stay as they were."""
        return {"steps_shared": self._steps_shared} if self._steps_shared else {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._steps_shared = state.get("steps_shared", 0)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._stop(exception)


class LoggedValues(Subscriber):
    """Copies what a module logs as Lightning itself gives it: for each step, or reduced over the epoch."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sanity_checks = CallsByThread()

    def install(self) -> list[Undo]:
        result = "trainer.connectors.logger_connector.result"
        wrappers = {
            f"{result}:_ResultMetric.update": self._update,
            f"{result}:_ResultCollection.metrics": self._reduce,
            "trainer.trainer:Trainer._run_sanity_check": self._sanity_checks.noting,
        }
        return [undo for package in _PACKAGES for undo in wrap_once_imported(package, wrappers)]

    def _update(self, update: Wrapper, result: Any, /, *args: Any, **kwargs: Any) -> Any:
        returned = update(result, *args, **kwargs)
        self.guard.run(self._copy, result, stored(result, "_forward_cache"), True)
        return returned

    def _reduce(self, metrics: Wrapper, results: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Lightning asks for an epoch's values several times, and computes them once."""
        waiting = [result for result in dict.values(results) if stored(result, "_computed") is None]
        returned = metrics(results, *args, **kwargs)
        for result in waiting:
            self.guard.run(self._copy, result, stored(result, "_computed"), False)
        return returned

    def _copy(self, result: Any, value: Any, is_of_step: bool) -> None:
        if self._sanity_checks.current() is not None or not self.threads.may_be_helped_by(current_thread_with_parent()):
            return
        meta = result.meta
        is_wanted = meta.on_step if is_of_step else meta.on_epoch
        if is_wanted and is_tensor(value) and value.numel() == 1 and (reading := self.meter.number(value)):
            name = meta.name if is_of_step else meta.forked_name(False)
            is_one_of_several = meta.add_dataloader_idx and meta.dataloader_idx is not None
            self.emit(ScalarLogged, name + f"/dataloader_idx_{meta.dataloader_idx}" * is_one_of_several, value, reading)


def _global_step(loop: Any) -> int:
    return int(loop.trainer.global_step)


_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"

register(
    Integration(
        callbacks=[LightningCallback],
        log_methods=[LogMethod(f"{name}.{_CONNECTOR}", "_LoggerConnector.log_metrics", None) for name in _PACKAGES],
        trainer_starts=[TrainerStart(name, "loops.fit_loop:_FitLoop.on_run_start", _global_step) for name in _PACKAGES],
        optimizer_wrappers={"*lightning*.LightningOptimizer": "_optimizer"},
        exit_signals={"*lightning*.SIGTERMException": "SIGTERM"},
    )
)

"""Lightning, which is published under two names."""

from typing import Any

from traintape._inspect.objects import is_tensor, stored
from traintape._integrations import Integration, LogMethod, TrainerStart, register
from traintape._integrations._callback import Callback
from traintape._runtime.events import ScalarLogged
from traintape._runtime.observers import Subscriber
from traintape._runtime.patches import Undo, Wrapper, wrap_once_imported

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


class MetricObjects(Subscriber):
    """Copies the values of logged `torchmetrics` objects as Lightning computes them, and never computes one itself."""

    def install(self) -> list[Undo]:
        result = "trainer.connectors.logger_connector.result:_ResultMetric"
        wrappers = {f"{result}.update": self._update, f"{result}.compute": self._compute}
        return [undo for package in _PACKAGES for undo in wrap_once_imported(package, wrappers)]

    def _update(self, update: Wrapper, result: Any, /, *args: Any, **kwargs: Any) -> Any:
        returned = update(result, *args, **kwargs)
        if self.threads.has_current():
            self.guard.run(self._copy, result, stored(result, "_forward_cache"), True)
        return returned

    def _compute(self, compute: Wrapper, result: Any, /, *args: Any, **kwargs: Any) -> Any:
        value = compute(result, *args, **kwargs)
        if self.threads.has_current():
            self.guard.run(self._copy, result, value, False)
        return value

    def _copy(self, result: Any, value: Any, is_of_step: bool) -> None:
        is_wanted = not result.is_tensor and (result.meta.on_step or not is_of_step)
        if is_wanted and is_tensor(value) and value.numel() == 1 and (reading := self.meter.number(value)):
            self.emit(ScalarLogged, result.meta.forked_name(is_of_step), value, reading)


def _global_step(loop: Any) -> int:
    return int(loop.trainer.global_step)


def _log_methods(package: str) -> list[LogMethod]:
    connector = f"{package}.trainer.connectors.logger_connector.logger_connector"
    return [
        LogMethod(f"{package}.core.module", "LightningModule.log", ("name", "value")),
        LogMethod(connector, "_LoggerConnector.log_metrics", None),
    ]


register(
    Integration(
        callbacks=[LightningCallback],
        log_methods=[method for package in _PACKAGES for method in _log_methods(package)],
        trainer_starts=[TrainerStart(name, "loops.fit_loop:_FitLoop.on_run_start", _global_step) for name in _PACKAGES],
        optimizer_wrappers={"*lightning*.LightningOptimizer": "_optimizer"},
        exit_signals={"*lightning*.SIGTERMException": "SIGTERM"},
    )
)

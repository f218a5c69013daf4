"""The integration for the small library in `with_new_integration.py`."""

from traintape._capture.parameter_source import ParameterSource
from traintape._inspect.objects import members
from traintape._integrations import Integration, LogMethod, ModuleWrapper, register


class FlatParameters(ParameterSource):
    has_own_optimizer = True

    def note_wrapper(self, wrapper):
        self.flat = dict(members(wrapper, "_parameters"))["flat"]

    def outline(self, optimizers):
        return None

    def groups(self, optimizer):
        return [list(self.scan().parameters.values())]

    def gradients(self, parameters):
        if self.flat.grad is None:
            return [None] * len(parameters)
        return [self.flat.grad[own.storage_offset() :][: own.numel()].view_as(own) for own in parameters]

    def shard(self, parameter):
        return 0

    def is_stepped_by(self, optimizer):
        return optimizer.param_groups[0]["params"][0] is self.flat


register(
    Integration(
        module_wrappers={"__main__.Engine": ModuleWrapper("inner", parameter_source=FlatParameters)},
        log_methods=[LogMethod("__main__", "Engine.report", ("name", "value"))],
    )
)

"""DeepSpeed, whose engine wraps the model and whose optimizers hold flat copies of the parameters."""

from traintape._capture.parameter_source import FlattenedParameters
from traintape._integrations import Integration, ModuleWrapper, register


class DeepSpeedParameters(FlattenedParameters):
    why_hidden = "DeepSpeed keeps parameters in flat copies"


register(
    Integration(
        module_wrappers={"*.DeepSpeedEngine": ModuleWrapper("module", parameter_source=DeepSpeedParameters)},
        optimizer_families={"deepspeed.ops.*Adam": "adam", "deepspeed.ops.*Lion": "lion"},
    )
)

"""TensorBoard, through PyTorch's writer or tensorboardX's."""

from traintape._integrations import Integration, LogMethod, register

_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_METHODS = {
    "SummaryWriter.add_scalar": ("tag", "scalar_value"),
    "SummaryWriter.add_scalars": ("main_tag", "tag_scalar_dict"),
}

register(Integration(log_methods=[LogMethod(module, *method) for module in _MODULES for method in _METHODS.items()]))

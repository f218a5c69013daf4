"""The wrappers that PyTorch's `checkpoint_wrapper` and `offload_wrapper` put around a module."""

from traintape._integrations import Integration, ModuleWrapper, register

register(Integration(module_wrappers={"*.ActivationWrapper": ModuleWrapper("_checkpoint_wrapped_module")}))

"""The wrapper that `torch.compile` puts around a module."""

from traintape._integrations import Integration, ModuleWrapper, register

register(Integration(module_wrappers={"*.OptimizedModule": ModuleWrapper("_orig_mod", is_compiled=True)}))

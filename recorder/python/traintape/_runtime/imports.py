"""Runs code when the program imports a module, without importing it for the program."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    """Calls `imported(module)` for each of these modules: now if it is loaded, or else once it is."""

    def __init__(self, names: Sequence[str], imported: Callable[[ModuleType], object]) -> None:
        self._imported = imported
        self._awaited = {name for name in names if sys.modules.get(name) is None}
        if self._awaited:
            sys.meta_path.insert(0, self)
        for name in [name for name in names if name not in self._awaited]:
            imported(sys.modules[name])

    def stop(self) -> None:
        self._awaited.clear()
        # A new list, since an import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        finders = sys.meta_path[:]  # Another thread may stop this watch.
        later = finders[finders.index(self) + 1 :] if self in finders else []
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self._awaited:
                vars(loader).pop("exec_module", None)
                self._awaited.discard(name)
                if not self._awaited:
                    self.stop()
                self._imported(module)

        loader.exec_module = exec_module

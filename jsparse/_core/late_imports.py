"""Acts on another library's module once the user imports it, so that jsparse need not."""

import dataclasses
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action(module)` now if the module has been imported, and otherwise when it is."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


@dataclasses.dataclass(frozen=True)
class _Finder(importlib.abc.MetaPathFinder):
    name: str
    action: Callable[[ModuleType], None]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (x.find_spec(name, path, target) for x in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.action)
        return spec


@dataclasses.dataclass(frozen=True)
class _Loader(importlib.abc.Loader):
    own: importlib.abc.Loader
    action: Callable[[ModuleType], None]

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self.own  # type: ignore[union-attr]
        self.own.exec_module(module)
        self.action(module)

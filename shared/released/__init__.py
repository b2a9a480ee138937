"""Version 1's module paths and names, for programs written against it. Nothing else needs this.

names.py says where each went. The other files hold what has no successor that behaves the same.
"""

from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

REPLACED: dict[Any, Any] = {}


class WithOldNames(ModuleType):
    """A name that the module lacks may be an old one, which then stands for its successor."""

    def __getattr__(self, name: str) -> Any:
        if found := successor(self, name):
            return getattr(*found)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if found := successor(self, name):
            REPLACED.setdefault(found, getattr(*found))
        ModuleType.__setattr__(*(found or (self, name)), value)

    def __delattr__(self, name: str) -> None:
        """This is how a mock undoes its patch."""
        if (found := successor(self, name)) and found in REPLACED:
            ModuleType.__setattr__(*found, REPLACED.pop(found))
        else:
            super().__delattr__(name)


def successor(module: ModuleType, name: str) -> tuple[ModuleType, str] | None:
    if name.startswith("__") or name in vars(module):
        return None
    from shared.released import names

    return names.find(module.__name__, name)


class Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if not name.startswith("shared.") or name.startswith("shared.released"):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if not spec:
            from shared.released import names

            spec = names.spec_of_gone_module(name)
        if spec and not spec.submodule_search_locations:
            spec.loader.create_module = lambda spec: WithOldNames(spec.name)
        return spec

"""Creates stand-in modules for a package, or its CUDA extension, that cannot be imported."""

import contextlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from recurc.compat.fallback import warn_once
from recurc.compat.packages import Package


class _MissingExtension(types.ModuleType):
    """Takes the place of a CUDA extension so that its package imports. Any call into it raises."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def fail(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"the CUDA extension {self.__name__} is missing or does not load; reinstall it"
            )

        return fail


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._text = f"Name: {name}\nVersion: {version}\nSummary: recurc's drop-ins\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(path)


class _MetadataFinder(importlib.metadata.DistributionFinder):
    """Gives a version for each stand-in, which transformers 4 needs to count it as installed.

    It answers only when asked by name, so lists of the installed packages do not change.
    """

    def __init__(self, package: Package) -> None:
        self.package = package

    def find_spec(self, *args: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        name = (getattr(context, "name", None) or "").lower().replace("_", "-")
        if name not in self.package.distributions:
            return []
        return [_Distribution(name, self.package.version)]


@contextlib.contextmanager
def missing_extensions(package: Package) -> Iterator[None]:
    """Provides stand-ins for the package's missing CUDA extensions, inside the block only.

    They are removed afterwards, because other code imports an extension to test whether it exists.
    """
    missing = []
    for name in package.extensions:
        try:
            importlib.import_module(name)
        except ImportError:
            sys.modules[name] = _MissingExtension(name)
            missing.append(name)
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


def is_stand_in(module: types.ModuleType) -> bool:
    return getattr(module, "__file__", None) is None


def import_or_stand_in(name: str) -> types.ModuleType:
    """Imports the real module if that works, and otherwise registers an empty one in its place."""
    parent_name, _, child = name.rpartition(".")
    parent = import_or_stand_in(parent_name) if parent_name else None
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    try:
        return importlib.import_module(name)
    except Exception as failure:  # Without a GPU or a dependency, these packages fail in many ways.
        if not (isinstance(failure, ModuleNotFoundError) and failure.name == name):
            if parent is None or not is_stand_in(parent):
                warn_once(
                    f"{name} is installed, but importing it fails with {failure!r}; "
                    "it now holds only recurc's drop-ins"
                )
            # Keep the real search path, so that the submodules that do work can still be imported.
            found = importlib.util.find_spec(name)
            if found is not None and found.submodule_search_locations is not None:
                spec.submodule_search_locations = found.submodule_search_locations
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if parent is not None:
        setattr(parent, child, module)
    return module


def give_version(package: Package) -> None:
    """Gives a stand-in the version that models check before they import from a package."""
    vars(sys.modules[package.name]).setdefault("__version__", package.version)
    finders = [x for x in sys.meta_path if isinstance(x, _MetadataFinder)]
    if all(finder.package is not package for finder in finders):
        # It comes last, so a real distribution is found first.
        sys.meta_path.append(_MetadataFinder(package))

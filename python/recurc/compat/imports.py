"""`install`, which makes imports from the original packages find the drop-ins."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from recurc.compat.fallback import remember_original, warn_once
from recurc.compat.hosts import adjust_transformers
from recurc.compat.packages import PACKAGES, Package
from recurc.compat.standins import give_version, import_or_stand_in, missing_extensions

#: By the id of an original: that original, and its drop-in.
Replacements = dict[int, tuple[Callable[..., Any], Callable[..., Any]]]


def _export_drop_ins(package: Package) -> Replacements:
    """Sets each drop-in in the package's modules, and returns the originals that they replaced."""
    replaced: Replacements = {}
    for function, paths in package.exports.items():
        for path in paths:
            module = import_or_stand_in(package.name + path)
            original = vars(module).get(function.__name__)
            if callable(original) and original is not function:
                replaced[id(original)] = original, function
                remember_original(function, original)
            setattr(module, function.__name__, function)
    return replaced


def _replace_imported_originals(replaced: Replacements) -> None:
    """Replaces the originals that modules of the three packages bound by `from ... import`.

    Any other module only gets a warning, since a user may hold an original in order to compare it
    with the drop-in.
    """
    packages = {package.name for package in PACKAGES}
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        found = {name: replaced[id(x)][1] for name, x in list(names.items()) if id(x) in replaced}
        if module_name.partition(".")[0] in packages:
            names.update(found)
        elif found:
            warn_once(
                f"{module_name} has already imported the original {', '.join(found)}, and keeps "
                "it; call recurc.compat.install() before that import"
            )


def install() -> None:
    """Makes imports from `fla`, `mamba_ssm` and `causal_conv1d` resolve to the drop-ins.

    Call it before a model's code is imported. The packages need not be installed, or have their
    CUDA extensions. If one is installed, its own layers call the drop-ins too, the rest of it keeps
    working, and its original functions take the calls that recurc cannot compute.
    """
    if torch.version.hip and torch.cuda.is_available():
        warn_once("recurc has no kernels for ROCm, so recurc.compat.install() changes nothing")
        return
    imported_before = set(sys.modules)
    replaced: Replacements = {}
    for package in PACKAGES:
        with missing_extensions(package):
            replaced |= _export_drop_ins(package)
        give_version(package)
    if replaced:
        _replace_imported_originals(replaced)
    adjust_transformers(imported_before)

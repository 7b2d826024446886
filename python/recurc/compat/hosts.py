"""Patches Hugging Face transformers so that its models call the drop-ins, on the CPU too.

transformers knows that the real packages need a GPU, and runs its own PyTorch code for CPU tensors
instead. An import hook patches its modules as they are imported, so `install` need not import any
of them.
"""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from recurc.compat.conv import ACTIVATIONS
from recurc.compat.fallback import warn_once
from recurc.compat.packages import DROP_INS, PACKAGES
from recurc.compat.standins import is_stand_in

#: The models of transformers 4 that choose between the kernels and PyTorch by the device alone.
#: Each maps to the method that it calls on the CPU, or to None if no method needs patching.
#: The other models are left alone: Jamba and Zamba choose by an option instead, Falcon-H1's fast
#: path calls `torch.cuda`, and the two paths of Zamba2 and of FalconMamba give different results.
_VERSION_4_CPU_METHODS = {
    "bamba": "torch_forward",
    "granitemoehybrid": "torch_forward",
    "lfm2": "slow_forward",
    "mamba": "slow_forward",
    "mamba2": "torch_forward",
    "qwen3_next": None,
}


class _AnySupportedActivation:
    """Compares equal to every activation that the drop-in convolution supports."""

    def __eq__(self, other: object) -> bool:
        return other is self or other in ACTIVATIONS


def _adjust_hub_kernels(module: types.ModuleType) -> None:
    """Edits the tables by which transformers 5 chooses between a package and its PyTorch code."""
    devices = getattr(module, "_PACKAGE_SUPPORTED_DEVICES", {})
    for package in PACKAGES:
        if package.name in devices:
            # Other accelerators need the real package, to which the drop-ins hand their calls.
            others = () if is_stand_in(sys.modules[package.name]) else devices[package.name]
            devices[package.name] = ("cpu", "cuda", *others)
    # transformers calls the package only if each keyword that is listed for it equals the listed
    # value. This entry leaves unsupported activations to transformers' own code.
    keywords = getattr(module, "_PACKAGE_NOT_SUPPORTED_KWARGS", {})
    for name in ("causal_conv1d", "mamba_ssm"):
        keywords[name] = (*keywords.get(name, ()), ("activation", _AnySupportedActivation()))


def _use_kernels_on_cpu(mixer: Any, method: str) -> None:
    """Patches a mixer class so that its CPU method takes the path that was written for CUDA."""
    in_pytorch = getattr(mixer, method)

    def forward(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if hidden_states.is_cpu and getattr(self, "activation", None) in ACTIVATIONS:
            return self.cuda_kernels_forward(hidden_states, *args, **kwargs)
        return in_pytorch(self, hidden_states, *args, **kwargs)

    setattr(mixer, method, forward)


def _adjust_version_4_model(module: types.ModuleType) -> None:
    """Puts the drop-ins into a model's module of transformers 4, and turns its fast path on.

    Without a GPU, the module has not imported the kernels, and their names are None or undefined.
    """
    names = vars(module)
    for name, function in DROP_INS.items():
        if names.get(name) is None and name != "FusedRMSNormGated":
            names[name] = function
    if is_stand_in(sys.modules["fla"]):
        # Make Qwen3-Next use its own norm. It would build fla's on the current CUDA device,
        # wherever the model is, and would fail if its config has no dtype.
        names["FusedRMSNormGated"] = None
    if "_causal_conv1d_cache" in names:
        names["_causal_conv1d_cache"] = tuple(
            DROP_INS[name] for name in ("causal_conv1d_update", "causal_conv1d_fn")
        )
    if "is_fast_path_available" in names:
        names["is_fast_path_available"] = True
    method = _VERSION_4_CPU_METHODS[module.__name__.split(".")[2]]
    for mixer in list(names.values()):
        if method and isinstance(mixer, type) and "cuda_kernels_forward" in vars(mixer):
            _use_kernels_on_cpu(mixer, method)


def _is_version_4() -> bool:
    return sys.modules["transformers"].__version__.startswith("4.")


def _adjustment(name: str) -> Callable[[types.ModuleType], None] | None:
    """The function that patches the module of this name, or None if it needs no patch."""
    if name == "transformers.integrations.hub_kernels":
        return _adjust_hub_kernels
    if name.startswith("transformers.models."):
        model = name.split(".")[2]
        is_listed = model in _VERSION_4_CPU_METHODS and name.endswith(f".modeling_{model}")
        if is_listed and _is_version_4():
            return _adjust_version_4_model
    return None


def _needs_missing_extension(name: str) -> bool:
    """Whether importing this module would fail for lack of mamba_ssm's CUDA extension.

    FalconMamba in transformers 4 imports that extension whenever mamba_ssm seems to be installed.
    """
    return (
        name == "transformers.models.falcon_mamba.modeling_falcon_mamba"
        and _is_version_4()
        and "selective_scan_cuda" not in sys.modules
    )


class _AdjustingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if adjust := _adjustment(self.name):
            adjust(module)


class _HidingLoader(importlib.machinery.SourceFileLoader):
    """Imports a model as if mamba_ssm were absent, so that it keeps to its own PyTorch code."""

    def exec_module(self, module: types.ModuleType) -> None:
        checks: Any = importlib.import_module("transformers.utils.import_utils")
        is_available = checks.is_mamba_ssm_available
        checks.is_mamba_ssm_available = lambda: False
        try:
            super().exec_module(module)
        finally:
            checks.is_mamba_ssm_available = is_available


class _AdjustingFinder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if _adjustment(name) is None and not _needs_missing_extension(name):
            return None
        loader = _AdjustingLoader if _adjustment(name) else _HidingLoader
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = loader(name, spec.loader.path)
        return spec


def adjust_transformers(imported_before: set[str]) -> None:
    """Installs the import hook, and patches the modules that are already imported.

    Args:
        imported_before: The modules that were imported before the drop-ins were in place. A model
            among them that cannot be patched gets a warning.
    """
    if any(isinstance(finder, _AdjustingFinder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _AdjustingFinder())
    for name, module in list(sys.modules.items()):
        if adjust := _adjustment(name):
            adjust(module)
        elif (
            name in imported_before
            and name.startswith("transformers.models.")
            and not DROP_INS.keys().isdisjoint(getattr(module, "__dict__", ()))
        ):
            warn_once(
                f"{name} has already chosen its kernels, and will not call recurc's; "
                "call recurc.compat.install() before it is imported"
            )

"""Makes the usual imports find the drop-ins."""

import importlib
import importlib.machinery
import importlib.util
import sys
import types

from recurc.compat import conv, fla, mamba

_DELTA = "chunk_gated_delta_rule fused_recurrent_gated_delta_rule"
_KDA, _GDN2, _GLA = (f"chunk_{x} fused_recurrent_{x}" for x in ("kda", "gdn2", "gla"))
_CONV, _SCAN = "causal_conv1d_fn causal_conv1d_update", "selective_scan_fn mamba_inner_fn"
_SSD = "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined"
#: For each package: the version that is mirrored, the drop-ins, and where each is imported from.
_PACKAGES = {
    "causal_conv1d": ("1.7.0", conv, {"": _CONV, ".causal_conv1d_interface": _CONV}),
    "mamba_ssm": (
        "2.3.2",
        mamba,
        {
            "": _SCAN,
            ".ops.selective_scan_interface": _SCAN,
            ".ops.triton.selective_state_update": "selective_state_update",
            ".ops.triton.ssd_combined": _SSD,
            ".ops.triton.mamba3.mamba3_siso_combined": "mamba3_siso_combined",
        },
    ),
    "fla": (
        "0.6.2",
        fla,
        {
            ".ops": f"{_DELTA} {_KDA} {_GDN2} {_GLA} chunk_dplr_delta_rule chunk_rwkv7",
            ".ops.gated_delta_rule": _DELTA,
            ".ops.kda": _KDA,
            ".ops.gdn2": _GDN2,
            ".ops.gla": _GLA,
            ".ops.generalized_delta_rule": "chunk_dplr_delta_rule",
            ".ops.generalized_delta_rule.dplr": "chunk_dplr_delta_rule",
            ".ops.rwkv7": "chunk_rwkv7",
            ".modules": "FusedRMSNormGated",
            ".modules.convolution": "causal_conv1d",
            ".modules.causal_conv1d": "causal_conv1d",
        },
    ),
}


def _module(name: str) -> types.ModuleType:
    """The real one, if it imports. Otherwise an empty one takes its place."""
    try:
        return importlib.import_module(name)
    except Exception:  # Without their GPU or their extensions, these packages fail in many ways.
        parent, _, child = name.rpartition(".")
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(name, None, is_package=True)
        )
        if parent:
            setattr(_module(parent), child, module)
        sys.modules[name] = module
        return module


def install() -> None:
    """Makes imports from `fla`, `mamba_ssm` and `causal_conv1d` resolve to the drop-ins.

    Call it before a model's code is imported. Where a real package is installed, all else in it
    goes on working, and its own layers call the drop-ins too.
    """
    for package, (version, source, places) in _PACKAGES.items():
        vars(_module(package)).setdefault("__version__", version)
        replaced = {}
        for path, names in places.items():
            module = _module(package + path)
            for name in names.split():
                if callable(original := vars(module).get(name)):
                    replaced[id(original)] = original, getattr(source, name)
                setattr(module, name, getattr(source, name))
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == package and module is not None:
                vars(module).update(
                    {
                        key: replaced[id(x)][1]
                        for key, x in vars(module).items()
                        if id(x) in replaced
                    }
                )

    # transformers keeps a list of the devices that the real packages run on, which lacks the CPU.
    if importlib.util.find_spec("transformers"):
        hub = importlib.import_module("transformers.integrations.hub_kernels")
        devices = getattr(hub, "_PACKAGE_SUPPORTED_DEVICES", {})
        devices.update(dict.fromkeys(_PACKAGES.keys() & devices.keys(), ("cuda", "cpu")))

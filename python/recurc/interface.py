"""What a spec asks of its caller, and the shapes that follow from it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Options = Mapping[str, bool | float]
Declaration = dict[str, Any]


def is_state(name: str) -> bool:
    return name.partition(".")[0] == "state"


class Interface:
    def __init__(self, described: dict[str, Any]) -> None:
        self.name: str = described["name"]
        self.heads: str = described["heads"]["name"]
        self.features: dict[str, Declaration] = {x["name"]: x for x in described["features"]}
        self.options: dict[str, Declaration] = {x["name"]: x for x in described["options"]}
        self.inputs: dict[str, Declaration] = {x["name"]: x for x in described["inputs"]}
        self.outputs: dict[str, Declaration] = {x["name"]: x for x in described["outputs"]}
        self.tensors = self.inputs | self.outputs
        self.with_tokens = frozenset(x for x in self.tensors if "T" in self.axes(x, {}))

    def flag(self, name: str, options: Options) -> bool:
        return bool(options.get(name, self.options[name]["default"]))

    def dims(self, tensor: str, options: Options) -> list[Declaration]:
        declared = self.tensors[tensor]
        alternate = declared["alternate_option"]
        return declared["alternate_dims" if alternate and self.flag(alternate, options) else "dims"]

    def axes(self, tensor: str, options: Options) -> list[str]:
        return [dim["axis"] for dim in self.dims(tensor, options)]

    def position(self, axis: str, name: str, tensor: Tensor, options: Options) -> int:
        """Where an axis other than B lies in the tensor."""
        dims = self.dims(name, options)
        spare = tensor.ndim - len(dims) if dims[0]["variadic"] else 0
        return self.axes(name, options).index(axis) + spare

    def wanted(self, options: Options, final_state: bool) -> tuple[str, ...]:
        return tuple(
            name
            for name, output in self.outputs.items()
            if (final_state or name in self.with_tokens)
            and (not output["enabled_by"] or self.flag(output["enabled_by"], options))
        )

    def sizes(self, tensors: Tensors, options: Options) -> dict[str, tuple[int, ...]]:
        """By axis. "B" is the batch of tensors with tokens, and "#" that of the others."""
        sizes: dict[str, tuple[int, ...]] = {}
        for name in [x for x in self.inputs if x in tensors]:
            shape, dims = tuple(tensors[name].shape), self.dims(name, options)
            for dim in dims:
                count = len(shape) - len(dims) + 1 if dim["variadic"] else 1
                own, shape = shape[:count], shape[count:]
                is_batch = dim["axis"] == "B" and name not in self.with_tokens
                if not dim["group"] and not (dim["optional"] and own in ((), (1,))):
                    sizes.setdefault("#" if is_batch else dim["axis"], own)
        packed = tensors.get("cu_seqlens")
        sizes.setdefault("#", sizes.get("B", (1,)) if packed is None else (packed.shape[0] - 1,))
        for name, feature in sorted(self.features.items(), key=lambda x: x[1]["history_of"]):
            taps = feature["history_of"]
            sizes.setdefault(name, (sizes[taps][0] - 1 if taps else feature["example"],))
        return sizes

    def empty_output(self, name: str, tensors: Tensors, options: Options) -> Tensor:
        """For tracing, where sizes may be symbols. The library works out those of real calls."""
        sizes = self.sizes(tensors, options)
        batch = "B" if name in self.with_tokens else "#"
        shape = [
            n for axis in self.axes(name, options) for n in sizes[batch if axis == "B" else axis]
        ]
        return next(iter(tensors.values())).new_empty(shape, dtype=self.dtype_of(name, tensors))

    def dtype_of(self, output: str, tensors: Tensors) -> torch.dtype:
        if (like := tensors.get(self.outputs[output]["like"])) is not None:
            return like.dtype
        is_double = any(x.dtype == torch.float64 for x in tensors.values())
        return torch.float64 if is_double else torch.float32

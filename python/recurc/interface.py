"""A spec's declared inputs, outputs and options, and the shapes and dtypes that follow from them.

The declarations are the JSON of `recurc_spec_interface`, whose fields `recurc.h` lists. Axes have
names: "B" is the batch, "T" is time, and the spec itself names its head axis and its feature axes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Options = Mapping[str, bool | float]
#: The JSON object that declares a tensor, a dimension, a feature axis or an option.
Declaration = dict[str, Any]


def is_state(name: str) -> bool:
    """Whether an input is an initial state: "state", or one of several, such as "state.ssm"."""
    return name.partition(".")[0] == "state"


class Interface:
    """Answers questions about a spec's tensors without calling the compiler."""

    def __init__(self, described: dict[str, Any]) -> None:
        self.name: str = described["name"]
        self.heads: str = described["heads"]["name"]
        self.features: dict[str, Declaration] = {x["name"]: x for x in described["features"]}
        #: The axis of the angles by which the step turns its vectors, if those depend on a state.
        self.phase_axis: str = described["phase_axis"]
        self.options: dict[str, Declaration] = {x["name"]: x for x in described["options"]}
        self.inputs: dict[str, Declaration] = {x["name"]: x for x in described["inputs"]}
        self.outputs: dict[str, Declaration] = {x["name"]: x for x in described["outputs"]}
        self.tensors = self.inputs | self.outputs
        #: The inputs and outputs that have a time axis.
        self.with_tokens = frozenset(x for x in self.tensors if "T" in self.axes(x, {}))

    def flag(self, name: str, options: Options) -> bool:
        return bool(options.get(name, self.options[name]["default"]))

    def dims(self, tensor: str, options: Options) -> list[Declaration]:
        """A tensor's dimensions. A flag such as `channels_first` may choose another layout."""
        declared = self.tensors[tensor]
        alternate = declared["alternate_option"]
        return declared["alternate_dims" if alternate and self.flag(alternate, options) else "dims"]

    def axes(self, tensor: str, options: Options) -> list[str]:
        return [dim["axis"] for dim in self.dims(tensor, options)]

    def position(self, axis: str, name: str, tensor: Tensor, options: Options) -> int:
        """The dimension of `tensor` that holds a named axis other than B.

        A variadic batch, `B...`, may span any number of dimensions, which shifts the others.
        """
        dims = self.dims(name, options)
        spare = tensor.ndim - len(dims) if dims[0]["variadic"] else 0
        return self.axes(name, options).index(axis) + spare

    def wanted(self, options: Options, final_state: bool) -> tuple[str, ...]:
        """The outputs of a call: those that its flags enable, with or without the final states."""
        return tuple(
            name
            for name, output in self.outputs.items()
            if (final_state or name in self.with_tokens)
            and (not output["enabled_by"] or self.flag(output["enabled_by"], options))
        )

    def sizes(self, tensors: Tensors, options: Options) -> dict[str, tuple[int, ...]]:
        """The size of each axis, read from the input tensors.

        A size is a tuple, since a variadic batch may span several dimensions. "B" is the batch of
        the tensors with a time axis. The extra key "#" is the batch of the others, such as states:
        it counts sequences, and so differs from "B" when they are packed.
        """
        sizes: dict[str, tuple[int, ...]] = {}
        for name in [x for x in self.inputs if x in tensors]:
            shape, dims = tuple(tensors[name].shape), self.dims(name, options)
            for dim in dims:
                count = len(shape) - len(dims) + 1 if dim["variadic"] else 1
                own, shape = shape[:count], shape[count:]
                is_batch = dim["axis"] == "B" and name not in self.with_tokens
                # A grouped head axis or a broadcast axis does not show the axis's full size.
                if not dim["group"] and not (dim["optional"] and own in ((), (1,))):
                    sizes.setdefault("#" if is_batch else dim["axis"], own)
        packed = tensors.get("cu_seqlens")
        sizes.setdefault("#", sizes.get("B", (1,)) if packed is None else (packed.shape[0] - 1,))
        # Fill in the feature axes that no tensor gave. A convolution's history is one shorter than
        # its taps, so it is sorted last.
        for name, feature in sorted(self.features.items(), key=lambda x: x[1]["history_of"]):
            taps = feature["history_of"]
            sizes.setdefault(name, (sizes[taps][0] - 1 if taps else feature["example"],))
        return sizes

    def empty_output(self, name: str, tensors: Tensors, options: Options) -> Tensor:
        """An uninitialized output, for fake implementations, where sizes may be symbolic.

        Real calls get their output shapes from the runtime instead.
        """
        sizes = self.sizes(tensors, options)
        batch = "B" if name in self.with_tokens else "#"
        shape = [
            n for axis in self.axes(name, options) for n in sizes[batch if axis == "B" else axis]
        ]
        return next(iter(tensors.values())).new_empty(shape, dtype=self.dtype_of(name, tensors))

    def dtype_of(self, output: str, tensors: Tensors) -> torch.dtype:
        """The dtype of the input that the output is declared `like`, or else the working dtype."""
        if (like := tensors.get(self.outputs[output]["like"])) is not None:
            return like.dtype
        is_double = any(x.dtype == torch.float64 for x in tensors.values())
        return torch.float64 if is_double else torch.float32

"""Runs an operator on DTensors, with each rank computing its own sequences or heads.

Sequences and heads are independent, so such a call needs no communication. Each dimension of the
device mesh splits the batch, the heads or nothing. A tensor that lacks the split axis, such as a
parameter when the batch is split, is replicated. Each rank then finds only its own share of that
tensor's gradient, which is marked as `Partial` for PyTorch to sum.

A tensor that is placed otherwise is redistributed first.
"""

from collections.abc import Callable

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from recurc.interface import Interface, Options, Tensors


def _dimension(
    interface: Interface, options: Options, name: str, x: Tensor, axis: str
) -> int | None:
    """The dimension of x that holds the axis, or None if x lacks it."""
    if name not in interface.tensors or axis not in interface.axes(name, options):
        return None
    return 0 if axis == "B" else interface.position(axis, name, x, options)


def _split_axis(interface: Interface, options: Options, tensors: Tensors, along: int) -> str | None:
    """The axis that one dimension of the mesh splits: the first that an input is sharded along.

    Inputs with tokens decide before the others, since they are the most costly to move.
    """
    found = []
    for name in sorted(tensors, key=lambda x: x not in interface.with_tokens):
        x = tensors[name]
        placement = x.placements[along] if isinstance(x, DTensor) else None
        if not isinstance(placement, Shard):
            continue
        if placement.dim == _dimension(interface, options, name, x, "T"):
            raise ValueError(
                f"'{name}' is sharded along time; shard it by batch or by heads, or pass its local "
                "tokens with parallel=recurc.ContextParallel(...)"
            )
        # A parameter that FSDP has sharded says nothing about how to split the work.
        if "B" in interface.axes(name, options):
            for axis in ("B", interface.heads):
                if placement.dim == _dimension(interface, options, name, x, axis):
                    found.append(axis)
    if found[:1] == ["B"] and "cu_seqlens" in tensors:
        raise ValueError("packed sequences cannot be sharded by batch; shard them by heads")
    return found[0] if found else None


class _Split:
    """How the work of one call is split over the mesh."""

    def __init__(
        self, interface: Interface, options: Options, tensors: Tensors, mesh: DeviceMesh
    ) -> None:
        self._interface, self._options, self._mesh = interface, options, mesh
        #: For each dimension of the mesh, the axis that it splits.
        self._axes = [_split_axis(interface, options, tensors, n) for n in range(mesh.ndim)]

    def _is_shared_by_all_heads(self, name: str, x: Tensor, dim: int, axis: str) -> bool:
        declared = self._interface.dims(name, self._options)
        is_grouped = any(each["axis"] == axis and each["group"] for each in declared)
        return is_grouped and x.shape[dim] == 1

    def local(self, name: str, x: Tensor) -> Tensor:
        """This rank's part of an input."""
        placements: list[Placement] = []
        of_gradient: list[Placement] = []
        sizes = list(x.shape)
        for along, axis in enumerate(self._axes):
            dim = _dimension(self._interface, self._options, name, x, axis) if axis else None
            if axis is None or dim is None or self._is_shared_by_all_heads(name, x, dim, axis):
                placements.append(Replicate())
                of_gradient.append(Partial() if axis else Replicate())
                continue
            if not isinstance(x, DTensor):
                raise TypeError(
                    f"'{name}' is a plain tensor among sharded ones, so it could be the whole or "
                    "this rank's part; make it a DTensor"
                )
            if sizes[dim] % self._mesh.size(along):
                raise ValueError(
                    f"'{name}' has the shape {list(x.shape)}, whose dimension {dim} cannot be "
                    f"split evenly over {self._mesh.size(along)} ranks; pad it"
                )
            sizes[dim] //= self._mesh.size(along)
            placements.append(Shard(dim))
            of_gradient.append(Shard(dim))
        if not isinstance(x, DTensor):
            if not x.requires_grad:
                return x
            x = DTensor.from_local(x, self._mesh, placements, run_check=False)
        # This also turns a `Partial` gradient into the input's own placement, by summing it.
        x = x.redistribute(self._mesh, placements)
        return x.to_local(grad_placements=of_gradient)

    def whole(self, name: str, x: Tensor) -> Tensor:
        """The DTensor of an output, from this rank's part."""
        placements: list[Placement] = []
        for axis in self._axes:
            dim = _dimension(self._interface, self._options, name, x, axis) if axis else None
            placements.append(Replicate() if dim is None else Shard(dim))
        return DTensor.from_local(x, self._mesh, placements, run_check=False)


def run_sharded(
    run: Callable[[Tensors], Tensors], interface: Interface, options: Options, tensors: Tensors
) -> Tensors:
    """Calls `run` on this rank's part of the tensors, and returns its outputs as DTensors."""
    meshes = {name: x.device_mesh for name, x in tensors.items() if isinstance(x, DTensor)}
    first, mesh = next(iter(meshes.items()))
    for name, other in meshes.items():
        if other != mesh:
            raise ValueError(f"'{name}' and '{first}' are on different device meshes; use one mesh")
    split = _Split(interface, options, tensors, mesh)
    found = run({name: split.local(name, x) for name, x in tensors.items()})
    return {name: split.whole(name, x) for name, x in found.items()}

"""State pools for serving: which state slot each sequence reads and writes."""

from typing import NamedTuple

from torch import Tensor

from recurc import _native


class Slots(NamedTuple):
    """Says which slot of a pool holds each sequence's state. The pool is then updated in place.

    A pool is a state tensor whose first axis counts state slots instead of sequences. The index
    tensors are int32 or int64, on the pool's device. `Slots()` means that sequence i uses slot i.

    A sequence is padding if the slot that it starts from or ends in is negative or equals `pad`. It
    then leaves the pool untouched, and its output is zero. A slot beyond the end of the pool is an
    error, and so is a slot that one sequence writes and another uses; see `check_errors`.

    Attributes:
        read: [sequences], the slot of each initial state. With `accepted`, it is
            [sequences, columns].
        write: [sequences], the slot for each final state. By default it is `read`; with `accepted`
            and `checkpoints`, it is the last checkpoint.
        checkpoints: [sequences, columns], slots for intermediate states. The slot in column c
            receives the state after (c + 1) * `every` tokens.
        every: The number of tokens between checkpoints.
        accepted: [sequences], for speculative decoding. A count of n makes the sequence start from
            the slot in column n - 1 of `read`. A count of 0 marks it as padding.
        pad: The slot number that marks a sequence as padding.
    """

    read: Tensor | None = None
    write: Tensor | None = None
    checkpoints: Tensor | None = None
    every: int = 0
    accepted: Tensor | None = None
    pad: int = -1


def check_errors() -> None:
    """Raises `ValueError` if a call that has finished on a GPU had bad `cu_seqlens` or slots.

    Indices in device memory are checked only as the kernels run, after the call has returned. The
    sequences concerned get NaN, and the next call on that GPU raises the error. Use this function
    when there is no next call, or after replaying a CUDA graph.

    It does not wait for running kernels, so synchronize first to cover those. Each error is raised
    once.
    """
    _native.check_errors()

"""Where a tensor's elements lie, and whether a kernel may touch them through its address."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

NULL_PAGES = (0, 1 << 12)  # where a tensor points once its storage is freed
FREED = "has had its storage freed or shrunk"


def is_plain(tensor: Tensor) -> bool:
    """Whether it is ordinary strided memory, with no subclass or transform in between."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor._is_zerotensor())
    )


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of the tensor once any gaps are closed."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def lies_as(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether its memory holds its values in this order, as they are."""
    if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.stride() == strides or tensor.numel() == 0:
        return True
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or actual == wanted for size, actual, wanted in dimensions)


def laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def fits_storage(tensor: Tensor) -> bool:
    end = tensor.storage_offset() * tensor.itemsize + extent(tensor)
    return tensor.numel() == 0 or int(end) <= tensor.untyped_storage().nbytes()


def fault_of(tensor: Tensor) -> str | None:
    """Why a plain tensor cannot be written, if it cannot."""
    if not fits_storage(tensor):
        return FREED
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    if not tensor.is_contiguous() and any(size > 1 and not stride for size, stride in dimensions):
        return "is expanded: more than one element refers to a single memory location; clone() it"
    return None


def watch(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a test for tensors of the same type, device, dtype, shape, strides and lazy bits.

    It is torch.compile's guard: one call into C++, and it keeps no tensor alive.
    """
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


class Regions:
    """The address ranges of some tensors."""

    def __init__(self, addresses: Iterable[int], extents: Iterable[int]) -> None:
        starts = np.array([NULL_PAGES[0], *addresses], np.int64)
        sizes = np.array([NULL_PAGES[1], *extents], np.int64)
        occupied = np.flatnonzero(sizes)
        self._order = occupied[np.argsort(starts[occupied], kind="stable")]
        self._starts = np.append(starts[self._order], np.iinfo(np.int64).max)
        self._ends = (starts + sizes)[self._order]
        self._reach = np.maximum.accumulate(self._ends)

    def overlapping(self) -> list[int]:
        """The positions of the tensors that share a range with another."""
        shared = self._ends > self._starts[1:]
        shared[1:] |= self._starts[1:-1] < self._reach[:-1]
        return [position - 1 for position in self._order[shared].tolist() if position]

    def touched_by(self, addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return addresses + sizes > self._starts[self._reach.searchsorted(addresses, "right")]

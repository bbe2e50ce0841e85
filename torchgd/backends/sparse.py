"""The rows that a sparse gradient names. A step is the usual sweep over only those.

That is right for rules under which a zero gradient leaves the parameter and its dense state
alone. State that goes on moving, such as momentum, is sparse too, and adds its own rows.
"""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torchgd import compat


class Named(NamedTuple):
    indices: Tensor  # of distinct rows, in order
    keys: Tensor  # the same, counting through all sparse dimensions
    values: Tensor  # the gradient's


def named_rows(name: str, grad: Tensor, dtype: torch.dtype, moving: list[Tensor]) -> Named:
    """Sum repeated rows in `dtype`, and give each of `moving` exactly the rows that any has."""
    shape = grad.shape[: grad.sparse_dim()]
    if any(tensor.sparse_dim() != len(shape) for tensor in moving):
        raise ValueError(f"the gradient and the state of {name} have different sparse dimensions")
    if not all(_are_in_range(compat.sparse_parts(t)[0], shape) for t in (grad, *moving)):
        raise out_of_range(name)
    parts = [_coalesced(t) for t in (grad.to(dtype), *moving)]
    keys = [_keys(part.indices(), shape) for part in parts]
    if not moving:
        return Named(parts[0].indices(), keys[0], parts[0].values())
    union, places = torch.cat(keys).unique(return_inverse=True)
    indices = parts[0].indices().new_empty(len(shape), len(union))
    padded = []
    for part, place in zip(parts, places.split(list(map(len, keys))), strict=True):
        indices[:, place] = part.indices()
        zeros = part.values().new_zeros(len(union), *grad.shape[len(shape) :])
        padded.append(zeros.index_copy_(0, place, part.values()))
    for tensor, values in zip(moving, padded[1:], strict=True):
        refill(tensor, indices, values)
    return Named(indices, union, padded[0])


def refill(tensor: Tensor, indices: Tensor, values: Tensor) -> None:
    """Let the sparse tensor hold these, with no copy."""
    tensor.data = _assemble(indices, values.detach(), tensor)


def out_of_range(name: str) -> IndexError:
    return IndexError(f"the sparse gradient or state of {name} has an index that is out of range")


def take(tensor: Tensor, indices: Tensor) -> Tensor:
    if tensor.is_sparse:
        return compat.sparse_parts(tensor)[1]
    # With one index, as for embeddings, whole rows are copied several times as fast.
    return tensor.index_select(0, indices[0]) if len(indices) == 1 else tensor[*indices]


def put(tensor: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Undo `take`, whose result for a sparse tensor is its own memory."""
    if not tensor.is_sparse and len(indices) == 1:
        tensor.index_copy_(0, indices[0], rows)
    elif not tensor.is_sparse:
        tensor.index_put_(tuple(indices), rows)


def _coalesced(tensor: Tensor) -> Tensor:
    """Whatever its flag says: two threads must never get one row."""
    if tensor.requires_grad:
        return tensor.coalesce()
    return _assemble(*compat.sparse_parts(tensor), tensor).coalesce()


def _assemble(indices: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, like.shape, device=like.device, check_invariants=False
    )


def _are_in_range(indices: Tensor, shape: torch.Size) -> bool:
    return not any(
        ((row < 0) | (row >= size)).any() for row, size in zip(indices, shape, strict=True)
    )


def _keys(indices: Tensor, shape: torch.Size) -> Tensor:
    terms = (row * prod(shape[dim + 1 :]) for dim, row in enumerate(indices))
    return sum(terms, indices.new_zeros(indices.shape[1]))

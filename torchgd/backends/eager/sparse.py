"""Applies a dense update to only those rows that a sparse gradient touches.

That is right for rules under which a zero gradient leaves the parameter and its dense state
alone. State that goes on moving, such as momentum, stays sparse and adds its own rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgd.backends.eager.calls import Row
from torchgd.compiler.columns import GRAD


def values(grad: Tensor) -> Tensor:
    return grad.to_sparse_coo().coalesce().values()


def update(
    row: Row, moving: list[int], is_linear: bool, write: Callable[[list[Row]], None]
) -> None:
    """`moving` lists the columns of the state that a zero gradient does not stop."""
    grad = row[GRAD].to_sparse_coo()
    if not all(row[column].is_sparse for column in moving):
        write([row | {GRAD: grad.to_dense()}])
        return
    if (
        is_linear and len(row) == len(moving) + 2
    ):  # torch adds and scales sparse tensors as they are
        write([row | {GRAD: grad}])
        return
    parts = {GRAD: grad.coalesce()} | {column: row[column].coalesce() for column in moving}
    parts = {column: _padded(part, parts) for column, part in parts.items()}
    where = tuple(parts[GRAD].indices())
    pieces = {c: parts[c].values() if c in parts else _take(t, where) for c, t in row.items()}
    write([pieces])
    for column, tensor in row.items():
        if column not in parts:
            _put(tensor, where, pieces[column])
        elif column != GRAD:
            tensor.copy_(parts[column])


# With one index, as for embeddings, whole rows are copied several times as fast.
def _take(tensor: Tensor, where: tuple[Tensor, ...]) -> Tensor:
    return tensor.index_select(0, *where) if len(where) == 1 else tensor[where]


def _put(tensor: Tensor, where: tuple[Tensor, ...], rows: Tensor) -> Tensor:
    return (
        tensor.index_copy_(0, where[0], rows) if len(where) == 1 else tensor.index_put_(where, rows)
    )


def _padded(part: Tensor, parts: dict[int, Tensor]) -> Tensor:
    """The same values, with explicit zeros wherever another part has a row."""
    padded = part
    for other in parts.values():
        if other is not part:
            zeros = torch.zeros_like(other.values(), dtype=part.dtype)
            padded = padded + torch.sparse_coo_tensor(
                other.indices(),
                zeros,
                part.shape,
                device=part.device,
                is_coalesced=True,
                check_invariants=False,
            )
    return padded.coalesce()

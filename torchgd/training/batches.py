"""Every kind of data that ``fit`` takes, as batches."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice, repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from torchgd.arrays import as_tensor

T = TypeVar("T")
Batch = tuple[Tensor, Tensor]
Data = Batch | Dataset[Any] | Iterable[Any]

_GATHERED_ELEMENTS = 1 << 14


class Batches:
    """Any kind of data as ``(inputs, targets)`` batches. Each iteration is a new pass."""

    def __init__(self, data: Any, size: int, like: Tensor, *, shuffle: bool) -> None:
        """`like` gives the device of the batches, and the dtype of floating-point arrays."""
        if type(data) is TensorDataset:  # Indexing its tensors beats collating its samples.
            data = data.tensors
        if _is_pair(data):
            data = _as_batch([_whole(part, like.dtype) for part in data])
        elif not _holds_samples(data):
            raise TypeError(
                "Expected (inputs, targets), a Dataset, a DataLoader or a stream of samples, "
                f"got {type(data).__name__}"
            )
        if not _is_stream(data) and len(data[0] if _is_pair(data) else data) == 0:
            raise ValueError("The data holds no samples")
        self.data, self.size, self.device, self.shuffle = data, size, like.device, shuffle

    def __iter__(self) -> Iterator[Batch]:
        """Yield the batches on the model's device."""
        if self.shuffle and _is_pair(self.data):
            return self._shuffled(*self.data)
        return ((x.to(self.device), y.to(self.device)) for x, y in self.unmoved())

    def unmoved(self) -> Iterable[Batch]:
        """Yield the batches where the data keeps them, and tensors in their own order."""
        return self._slices if _is_pair(self.data) else map(_as_batch, self._collated())

    @cached_property
    def _slices(self) -> list[Batch]:
        return list(self._split(*self.data))

    def _split(self, inputs: Tensor, targets: Tensor) -> Iterator[Batch]:
        return zip(inputs.split(self.size), targets.split(self.size), strict=True)

    def _shuffled(self, inputs: Tensor, targets: Tensor) -> Iterator[Batch]:
        # Small batches are gathered many at a time, as each gather has a fixed cost.
        batch_elements = self.size * (inputs[0].numel() + targets[0].numel())
        block = self.size * max(1, _GATHERED_ELEMENTS // batch_elements)
        for picks in torch.randperm(len(inputs)).to(inputs.device).split(block):
            gathered = (t.index_select(0, picks.to(t.device)) for t in (inputs, targets))
            yield from self._split(*(t.to(self.device) for t in gathered))

    def _collated(self) -> Iterable[Any]:
        data = self.data
        if isinstance(data, DataLoader):
            return data
        samples = iter(data) if _is_stream(data) else (data[i] for i in self._order(len(data)))
        return map(default_collate, iter(lambda: list(islice(samples, self.size)), []))

    def _order(self, length: int) -> Iterable[int]:
        return torch.randperm(length).tolist() if self.shuffle else range(length)


def _is_pair(data: Any) -> bool:
    """Whether ``data`` is whole tensors or arrays, rather than a list of samples."""
    return isinstance(data, tuple | list) and len(data) > 0 and hasattr(data[0], "shape")


def _whole(part: Any, dtype: torch.dtype) -> Tensor:
    tensor = as_tensor(part)
    is_float_array = tensor.is_floating_point() and not isinstance(part, Tensor)
    return tensor.to(dtype) if is_float_array else tensor


def _holds_samples(data: Any) -> bool:
    is_table = isinstance(data, dict) or hasattr(data, "ndim")
    return isinstance(data, Dataset | Iterable) and not is_table


def _is_stream(data: Any) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return isinstance(data, IterableDataset) or not indexable


def _as_batch(batch: Any) -> Batch:
    match batch:
        case (Tensor() as inputs, Tensor() as targets) if inputs.dim() and targets.dim():
            if len(inputs) != len(targets):
                raise ValueError(f"Got {len(inputs)} inputs but {len(targets)} targets")
            return inputs, targets
    raise TypeError(
        "The data must give pairs of an input and a target, which batch into two tensors whose "
        "first dimension counts the samples"
    )


def in_epochs(one_pass: Iterable[T], epochs: int, steps: int | None) -> Iterator[Iterable[T]]:
    """Yield each epoch's work: a whole pass, or the next ``steps`` items of repeated passes."""
    if steps is None:
        return repeat(one_pass, epochs)

    def passes() -> Iterator[T]:
        while first := list(islice(items := iter(one_pass), 1)):
            yield from first
            yield from items

    endless = passes()
    return (islice(endless, steps) for _ in range(epochs))

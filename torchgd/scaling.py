"""Feature scaling, as layers whose fitted statistics travel in the model's ``state_dict``."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchgd.arrays import as_tensor

__all__ = ["MinMax", "ZScore"]

_EPS = torch.finfo(torch.float64).eps
_CHUNK_ELEMENTS = 1 << 20  # Bounds the float64 copy that fitting makes.


class _Scaler(nn.Module):
    """The map (x − offset) / scale, with one offset and one scale for each feature."""

    offset: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Empty until fitted. float64 keeps large offsets, such as timestamps, exact.
        self.register_buffer("offset", torch.empty(0, dtype=torch.float64))
        self.register_buffer("scale", torch.empty(0, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_take_saved_shape)

    def fit(self, x: Tensor | Iterable[Any]) -> Self:
        """Learn the statistics from training data, in place of any earlier ones.

        Args:
            x: a tensor or array whose first dimension counts the samples, or an iterable of such
                batches, each with at least two dimensions. Of an ``(inputs, targets)`` batch, as
                a DataLoader gives, the inputs are used.
        """
        offset, scale = self._statistics(_chunks(x))
        if not (offset.isfinite().all() and scale.isfinite().all()):
            raise ValueError("Cannot fit a scaler: the spread of the data overflows float64")
        # A scaler that was moved to a device stays there; otherwise it joins the data.
        device = offset.device if self.offset.is_cpu else self.offset.device
        self.offset, self.scale = offset.to(device), scale.to(device)
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Scale a batch or one sample. Integer input gives torch's default floating dtype."""
        offset, scale = self._fitted_to(x)
        numbers = x.byte() if x.dtype == torch.bool else x
        return ((numbers - offset) / scale).to(_result_dtype(x))

    def inverse(self, x: Tensor) -> Tensor:
        """Undo the scaling."""
        offset, scale = self._fitted_to(x)
        return (x * scale + offset).to(_result_dtype(x))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move, but not a cast: in 16 bits the statistics would overflow or round away."""

        def keep_dtype(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(keep_dtype, recurse)

    def _statistics(self, chunks: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _fitted_to(self, x: Tensor) -> tuple[Tensor, Tensor]:
        name, features = type(self).__name__, self.offset.shape
        if self.offset.numel() == 0:
            raise RuntimeError(f"{name} is not fitted: call fit(x) or load a state_dict first")
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} scales tensors, got {type(x).__name__}")
        if features and x.shape[-len(features) :] != features:
            raise ValueError(
                f"{name} was fitted on samples of shape {tuple(features)}, got {tuple(x.shape)}"
            )
        # A 0-dim operand would not raise the arithmetic to float64.
        shape = features or (1,) * x.dim()
        return self.offset.to(x.device).view(shape), self.scale.to(x.device).view(shape)


class ZScore(_Scaler):
    """Scale each feature to mean 0 and standard deviation 1, like sklearn's ``StandardScaler``.

    ``offset`` holds the means and ``scale`` the population standard deviations. A constant
    feature gets a scale of 1.

    Example:
        >>> model = nn.Sequential(ZScore().fit(train_x), nn.Linear(8, 1))
    """

    def _statistics(self, chunks: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
        count = 0
        mean = squares = torch.zeros((), dtype=torch.float64)
        for chunk in chunks:
            # Merging centred sums (Chan et al.) avoids the cancellation in E[x²] − E[x]².
            chunk_variance, chunk_mean = torch.var_mean(chunk, dim=0, correction=0)
            shift, share = chunk_mean - mean, len(chunk) / (count + len(chunk))
            squares = squares + len(chunk) * chunk_variance + (count * share) * shift * shift
            mean = mean + share * shift
            count += len(chunk)
        deviation = (squares / count).sqrt()
        is_rounding_noise = deviation <= count * _EPS * mean.abs()
        return mean, deviation.masked_fill(is_rounding_noise, 1)


class MinMax(_Scaler):
    """Scale each feature's training range to [0, 1], like sklearn's ``MinMaxScaler``.

    ``offset`` holds the minima and ``scale`` the ranges. A constant feature gets a scale of 1.
    Values outside the training range are not clipped.

    Example:
        >>> model = nn.Sequential(MinMax().fit(train_x), nn.Linear(8, 1))
    """

    def _statistics(self, chunks: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
        low, high = next(chunks).aminmax(dim=0)
        for chunk in chunks:
            low, high = low.minimum(chunk.amin(dim=0)), high.maximum(chunk.amax(dim=0))
        span = high - low
        return low, span.masked_fill(span < 10 * _EPS, 1)


def _chunks(data: Any) -> Iterator[Tensor]:
    """Yield the samples in checked, non-empty float64 chunks; at least one, or raise."""
    if isinstance(data, torch.utils.data.Dataset):
        raise TypeError("A Dataset gives samples, not batches: wrap it in a DataLoader")
    features, found = None, False
    for batch in [_as_batch(data)] if hasattr(data, "shape") else map(_inputs_of, data):
        if features is not None and batch.shape[1:] != features:
            raise ValueError(
                f"Batches disagree on the shape of a sample: {tuple(features)}, "
                f"then {tuple(batch.shape[1:])}"
            )
        features = batch.shape[1:]
        if batch.numel() == 0:
            continue
        found = True
        for chunk in batch.split(max(1, _CHUNK_ELEMENTS // features.numel())):
            yield _require_finite(chunk.to(torch.float64))
    if not found:
        raise ValueError("Cannot fit a scaler on no data")


def _inputs_of(item: Any) -> Tensor:
    """The inputs of one batch among several. A sample taken for a batch would pool its features."""
    inputs, *targets = item if isinstance(item, tuple | list) and item else [item]
    batch = _as_batch(inputs)
    is_labelled_sample = any(np.isscalar(t) or getattr(t, "ndim", 1) == 0 for t in targets)
    if batch.dim() < 2 or is_labelled_sample:
        raise ValueError(
            f"An item of shape {tuple(batch.shape)} looks like one sample, not a batch: stack the "
            "samples, or use a DataLoader. Batches of a single feature need the shape (n, 1)."
        )
    return batch


def _as_batch(batch: Any) -> Tensor:
    if not getattr(batch, "shape", None):
        raise TypeError(f"A batch must be a tensor with a sample dimension, got {batch!r}")
    batch = as_tensor(batch)
    if batch.is_complex():
        raise TypeError("Cannot fit a scaler on complex data")
    return batch


def _require_finite(chunk: Tensor) -> Tensor:
    bad = ~chunk.isfinite()
    if bad.any():
        feature = bad.nonzero()[0, 1:].tolist()
        where = f", in feature {', '.join(map(str, feature))}" if feature else ""
        raise ValueError(f"Cannot fit a scaler: the data holds NaN or inf{where}")
    return chunk


def _result_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.get_default_dtype()


def _take_saved_shape(scaler: _Scaler, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Resize the buffers before loading, because the data decides their shape."""
    offset, scale = state.get(prefix + "offset"), state.get(prefix + "scale")
    if isinstance(offset, Tensor) and isinstance(scale, Tensor) and offset.shape == scale.shape:
        scaler.offset = offset.new_empty(offset.shape, device=scaler.offset.device)
        scaler.scale = torch.empty_like(scaler.offset)

"""Inputs that were not tensors, on their way into a model."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchgd.arrays import column_names
from torchgd.scaling import Scaler


class Feeder:
    """Calls a model on inputs in its own dtype, while its scalers see them unrounded."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.scalers = [module for module in model.modules() if isinstance(module, Scaler)]
        self.takes_indices: bool | None = None

    def columns_for(self, inputs: Any) -> list[str] | None:
        """The order in which the model expects the columns of the training inputs."""
        given, first = column_names(inputs), self.model
        while isinstance(first, nn.Sequential) and len(first):
            first = first[0]
        for scaler in self.scalers:
            names = scaler.column_names
            if names and (scaler is first or sorted(names) == sorted(given or ())):
                return names
        return given

    def __call__(self, inputs: Tensor) -> Any:
        if inputs.is_floating_point():
            return self._on_floats(inputs)
        if inputs.is_complex():
            return self.model(inputs)
        if self.takes_indices is not None:
            return self._on_integers(inputs, self.takes_indices)
        # A model may index with no Embedding, or have one for something else: try both ways.
        guess = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.model.modules())
        try:
            outputs = self._on_integers(inputs, guess)
        except (RuntimeError, IndexError, TypeError) as error:
            guess = not guess
            try:
                outputs = self._on_integers(inputs, guess)
            except (RuntimeError, IndexError, TypeError):
                raise error from None
        self.takes_indices = guess
        return outputs

    def _on_integers(self, inputs: Tensor, as_indices: bool) -> Any:
        if not as_indices:
            return self._on_floats(inputs)
        with self._scaling(inputs, None):
            return self.model(inputs if inputs.dtype == torch.bool else inputs.long())

    def _on_floats(self, inputs: Tensor) -> Any:
        if not self.scalers or inputs.dtype == self.dtype:
            return self.model(inputs.to(self.dtype))
        exact = inputs.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        rounded = exact.to(self.dtype)
        with self._scaling(exact, rounded):
            return self.model(rounded)

    @contextmanager
    def _scaling(self, exact: Tensor, rounded: Tensor | None) -> Iterator[None]:
        """Let each scaler that is given ``rounded``, or a view of it, scale ``exact`` instead."""

        def rescale(scaler: Any, arguments: tuple[Any, ...], scaled: Tensor) -> Tensor:
            if not arguments or not isinstance(x := arguments[0], Tensor):
                return scaled
            if rounded is None:
                return (
                    scaled if x.is_floating_point() else scaler.forward(x.double()).to(self.dtype)
                )
            if x.dtype != self.dtype or x.requires_grad or not _shares_memory(x, rounded):
                _warn_if_blurred(scaler, x.dtype)
                return scaled
            same = exact.as_strided(x.shape, x.stride(), x.storage_offset())
            # The model may have written to its input.
            return scaler.forward(same.where(same.to(x.dtype) == x, x)).to(x.dtype)

        with ExitStack() as hooks:
            for scaler in self.scalers:
                hooks.enter_context(scaler.register_forward_hook(rescale, prepend=True))
            yield


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _warn_if_blurred(scaler: Scaler, dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        return
    if (torch.finfo(dtype).eps * scaler.offset.abs() > 0.1 * scaler.scale).any():
        warnings.warn(
            f"The inputs are rounded to {dtype} before {type(scaler).__name__} sees them, which "
            "blurs a feature that lies far from 0. Give the scaler the inputs, or a slice of them.",
            stacklevel=1,
        )

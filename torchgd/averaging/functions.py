"""torch's averaging functions, on the engine."""

from collections import deque
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from torchgd import compat
from torchgd.averaging.follower import Follower
from torchgd.backends import memory
from torchgd.compiler.codecs import FORMATS
from torchgd.runtime import sharding

# torch's AveragedModel calls a function once for each device and dtype, and models may share one.
MOST_PAIRINGS = 16


class Pairing:
    """A list of averages, with the engine that has planned for it."""

    def __init__(self, averages: Sequence[Tensor], updates: int) -> None:
        self.averages, self._follower = list(averages), Follower()
        names = [f"average {i}" for i in range(len(averages))]
        self._groups: list[dict[str, Any]] = [{"params": self.averages, "param_names": names}]
        self._copied = [i for i, average in enumerate(averages) if not _is_averaged(average)]
        # The count seeds 16-bit rounding, so new tensors must not make it start again.
        self._states = {t: {"step": updates} for t in averages if _is_narrow(t)}

    def is_for(self, averages: Sequence[Tensor]) -> bool:
        if len(averages) != len(self.averages):
            return False
        return all(map(is_, averages, self.averages)) or all(map(_is_same, averages, self.averages))

    def move(self, sources: Sequence[Tensor], share: float | Tensor) -> None:
        given: list[Any] = list(sources)
        for i in self._copied:
            is_odd = sources[i].shape != self.averages[i].shape
            if is_odd and (mismatch := _mismatch(self.averages, sources)):
                raise mismatch
            given[i] = None
        self._groups[0]["share"] = share
        try:
            self._follower.move(self._groups, given, self._states, {})
        except ValueError as error:  # it speaks of gradients
            raise _mismatch(self.averages, sources) or error from None
        for i in self._copied:
            self.averages[i].detach().copy_(sources[i].detach())


class MultiAverage:
    """A `multi_avg_fn`: it moves a list of averages in place. No decay means equal weights."""

    def __init__(self, decay: float | None) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ValueError(
                f"Invalid decay value {decay} provided. Please provide a value in [0,1] range."
            )
        self.decay, self._updates = decay, 0
        self._pairings = deque[Pairing](maxlen=MOST_PAIRINGS)

    @compat.outside_dynamo
    def __call__(
        self, averages: Sequence[Tensor], sources: Sequence[Tensor], count: Any = None
    ) -> None:
        if len(averages) != len(sources):
            raise ValueError(f"there are {len(averages)} averages for {len(sources)} tensors")
        share = self.share(count)
        for pairing in self._pairings:
            if pairing.is_for(averages):
                break
        else:
            is_readable = count is not None and getattr(count, "is_cpu", True)
            updates = max(self._updates, int(count) if is_readable else 0)
            self._pairings.appendleft(pairing := Pairing(averages, updates))
        pairing.move(sources, share)
        self._updates += 1

    def share(self, count: Any) -> float | Tensor:
        """The weight of the newest model, after `count` others."""
        if self.decay is not None:
            return 1 - self.decay
        if count is None:
            raise TypeError("an equally weighted average needs the number of models averaged")
        return 1 / ((float(count) if getattr(count, "is_cpu", True) else count) + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return MultiAverage, (self.decay,), {"_updates": self._updates}


class SingleAverage:
    """An `avg_fn`: it returns one new average."""

    def __init__(self, decay: float | None) -> None:
        self.multi = MultiAverage(decay)
        self._blanks: dict[Any, tuple[Tensor, MultiAverage]] = {}

    @compat.outside_dynamo
    def __call__(self, average: Tensor, source: Tensor, count: Any = None) -> Tensor:
        if error := _mismatch([average], [source]):
            raise error
        average, source = average.detach(), source.detach()
        if not _is_averaged(average):
            return source.to(average.dtype, copy=True)
        if not _is_narrow(average):  # one operation, with nothing to fuse and no rounding to mind
            return average.lerp(source.to(average.dtype), self.multi.share(count))
        # The engine plans for a tensor that stays, so there is one for each kind of average.
        kind = average.shape, average.dtype, average.device, sharding.placement(average)
        if kind not in self._blanks:
            with torch.inference_mode(False):
                self._blanks[kind] = torch.empty_like(average), MultiAverage(self.multi.decay)
        blank, move = self._blanks[kind]
        move([blank.copy_(average)], [source], count)
        return blank.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return SingleAverage, (self.multi.decay,)


def _is_averaged(tensor: Tensor) -> bool:
    """Integers are indices, counts and masks, of which an average means nothing."""
    return tensor.dtype.to_real() in FORMATS and tensor.layout == torch.strided


def _is_narrow(tensor: Tensor) -> bool:
    return _is_averaged(tensor) and tensor.dtype.to_real().itemsize == 2


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Whether they are one tensor but for `detach()`, which callers apply anew for each update."""
    one, other = sharding.local(one), sharding.local(other)
    is_alike = one.dtype == other.dtype and one.device == other.device
    return is_alike and memory.is_plain(one) and memory.is_plain(other) and one.is_set_to(other)


def _mismatch(averages: Sequence[Tensor], sources: Sequence[Tensor]) -> ValueError | None:
    for i, (average, source) in enumerate(zip(averages, sources, strict=True)):
        if (average.shape, average.device) != (source.shape, source.device):
            return ValueError(
                f"average {i} has shape {tuple(average.shape)} on {average.device}, but the "
                f"tensor that it follows has {tuple(source.shape)} on {source.device}"
            )
    return None

"""Hooks on parameters that last no longer than their listener."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from torchgd import compat


class Hooks:
    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self._hook = partial(_call, weakref.WeakMethod(method))
        # With the parameter, so that its id stays its own.
        self._handles: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._unhooked: list[Tensor] = []
        weakref.finalize(self, _remove, self._handles)

    def __contains__(self, param: Tensor) -> bool:
        return id(param) in self._handles

    def misses_any(self) -> bool:
        """Whether a parameter has thawed, or got its shape."""
        return any(map(_gets_gradients, self._unhooked))

    def follow(self, params: Iterable[Tensor]) -> None:
        """Hook these and no others. Not for use inside a hook."""
        wanted = {id(param): param for param in params}
        _remove({key: self._handles.pop(key) for key in self._handles.keys() - wanted.keys()})
        for key, param in wanted.items():
            if key not in self._handles and _gets_gradients(param):
                self._handles[key] = param, param.register_post_accumulate_grad_hook(self._hook)
        self._unhooked = [param for key, param in wanted.items() if key not in self._handles]


def _gets_gradients(param: Tensor) -> bool:
    return param.requires_grad and not is_lazy(param) and param.is_leaf


@compat.outside_dynamo
def _call(listener: "weakref.WeakMethod[Any]", param: Tensor) -> None:
    if method := listener():
        method(param)


def _remove(handles: dict[int, tuple[Tensor, RemovableHandle]]) -> None:
    for _, handle in handles.values():
        handle.remove()

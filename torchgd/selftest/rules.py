"""Every rule, as torchgd spells it and as torch does."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import torchgd
from torchgd import compat
from torchgd.selftest import references

Factory = Callable[..., Optimizer]

OURS = "torchgd"
ORACLE = "torch default"
FOREACH = "torch foreach"
FUSED = "torch fused"

# Options are spelled out where the rivals' defaults differ.
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
RULES: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.01},
    "Momentum": {"lr": 0.01, "momentum": 0.9},
    "NAG": {"lr": 0.01, "momentum": 0.9},
    "Adagrad": {},
    "Adadelta": {},
    "RMSprop": {},
    "Adam": _ADAM,
    "AdamW": _ADAM | {"weight_decay": 0.01},
    "Adamax": {},
    "NAdam": {},
    "RAdam": _ADAM | {"lr": 0.01},
    "ASGD": {},
    "Rprop": {},
    "Lion": {"lr": 1e-4, "betas": (0.9, 0.99)},
    "NormalizedGD": {"lr": 0.1},
    "Adafactor": {},
    "LAMB": _ADAM | {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.01},
    "LARS": {"lr": 1.0, "momentum": 0.9, "weight_decay": 0.01, "trust_coefficient": 0.01},
    "AdamWScheduleFree": _ADAM | {"weight_decay": 0.01},
    "Prodigy": _ADAM | {"lr": 1.0, "d0": 1e-4},
}
NOT_IN_TORCH: dict[str, Factory] = {
    "Lion": references.Lion,
    "NormalizedGD": references.NormalizedGD,
    "LAMB": references.LAMB,
    "LARS": references.LARS,
    "AdamWScheduleFree": references.AdamWScheduleFree,
    "Prodigy": references.Prodigy,
}
# A library's class for a rule has the rule's name unless it is listed here.
SGD_SPELLING: dict[str, tuple[str, dict[str, Any]]] = {
    "Momentum": ("SGD", {}),
    "NAG": ("SGD", {"nesterov": True}),
}


def ours(rule: str, **options: Any) -> Factory:
    return partial(getattr(torchgd, rule), **RULES[rule], **options)


def torchs(rule: str, **options: Any) -> Factory:
    name, spelling = SGD_SPELLING.get(rule, (rule, {}))
    built_in = NOT_IN_TORCH.get(rule) or getattr(torch.optim, name)
    return partial(built_in, **RULES[rule], **spelling, **options)


def torch_paths(rule: str, paths: Collection[str] = ("foreach", "fused")) -> dict[str, Factory]:
    """torch's default path, and those of `paths` that the rule has."""
    found = {ORACLE: torchs(rule)}
    if "foreach" in paths:
        found[FOREACH] = torchs(rule, foreach=True)
    if "fused" in paths and "fused" in inspect.signature(torchs(rule)).parameters:
        found[FUSED] = torchs(rule, fused=True)
    return found


def with_clipping(make: Factory, max_norm: float) -> Factory:
    """The way to clip with torch.optim."""

    def build(params: list[Tensor]) -> Optimizer:
        def clip(*_: Any) -> None:
            torch.nn.utils.clip_grad_norm_(params, max_norm)

        optimizer = make(params)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    return build


def on_sparse_gradients(make: Factory) -> Factory:
    """The same optimizer, given each gradient as a sparse tensor."""

    def build(params: list[Tensor], **options: Any) -> Optimizer:
        def thin_out(*_: Any) -> None:
            for param in params:
                param.grad = None if param.grad is None else param.grad.to_sparse(1)

        optimizer = make(params, **options)
        optimizer.register_step_pre_hook(thin_out)
        return optimizer

    return build


def on_fp32_copy(make: Factory) -> Factory:
    """The way to keep small updates to 16-bit weights with torch.optim."""

    def build(params: list[Tensor]) -> Optimizer:
        masters = [param.detach().float() for param in params]

        def widen(*_: Any) -> None:
            for master, param in zip(masters, params, strict=True):
                master.grad = None if param.grad is None else param.grad.float()

        @torch.no_grad()
        def narrow(*_: Any) -> None:
            compat.foreach("copy_")(params, masters)

        optimizer = make(masters)
        optimizer.register_step_pre_hook(widen)
        optimizer.register_step_post_hook(narrow)
        return optimizer

    return build

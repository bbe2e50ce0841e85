"""The rules, and every implementation of each that can run here."""

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

import torchgd
from benchmarks import references

Factory = Callable[..., Optimizer]

OURS = "torchgd"
ORACLE = "torch default"
COMPILED = "torch compiled"
UNCOMPILED = [ORACLE, "torch foreach", "torch fused"]
RIVALS = ["foreach", "fused", "compiled", "deepspeed", "optimi", "flashoptim"]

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
}
NOT_IN_TORCH: dict[str, Factory] = {
    "Lion": references.Lion,
    "NormalizedGD": references.NormalizedGD,
}
# A library's class for a rule has the rule's name unless it is listed here.
_SGD_SPELLING: dict[str, tuple[str, dict[str, Any]]] = {
    "Momentum": ("SGD", {}),
    "NAG": ("SGD", {"nesterov": True}),
}


def ours(rule: str, **options: Any) -> Factory:
    return partial(getattr(torchgd, rule), **RULES[rule], **options)


def torchs(rule: str, **options: Any) -> Factory:
    name, spelling = _SGD_SPELLING.get(rule, (rule, {}))
    built_in = NOT_IN_TORCH.get(rule) or getattr(torch.optim, name)
    return partial(built_in, **RULES[rule], **spelling, **options)


def contenders(
    rule: str, device: str, rivals: Collection[str] = ("foreach", "fused")
) -> dict[str, Factory]:
    """torch's default path, torchgd, and those of `rivals` that are installed and have the rule."""
    found = {ORACLE: torchs(rule), OURS: ours(rule)}
    if "foreach" in rivals:
        found["torch foreach"] = torchs(rule, foreach=True)
    if "fused" in rivals and "fused" in inspect.signature(torchs(rule)).parameters:
        found["torch fused"] = torchs(rule, fused=True)
    if "compiled" in rivals and rule not in NOT_IN_TORCH:
        found[COMPILED] = partial(_compiled, torchs(rule))
    for library, (its_device, lookup) in _LIBRARIES.items():
        wanted = library in rivals and device == its_device and importlib.util.find_spec(library)
        if wanted and (make := lookup(rule)):
            found[library] = partial(make, **RULES[rule])
    return found


def in_groups(make: Factory, groups: int) -> Factory:
    """The same optimizer, with the parameters dealt out to `groups` groups."""
    return lambda params: make([{"params": params[first::groups]} for first in range(groups)])


def _compiled(make: Factory, params: Any) -> Optimizer:
    # Earlier graphs count towards Dynamo's recompile limit, past which it runs eagerly.
    torch.compiler.reset()
    optimizer = make(params)
    optimizer.step = torch.compile(optimizer.step)  # type: ignore[assignment]
    return optimizer


def _deepspeed(rule: str) -> Factory | None:
    if rule not in ("Adam", "AdamW"):
        return None
    adam = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
    # The import sets this, which makes each of torch.optim's steps search for NVIDIA's driver.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    return partial(adam, adamw_mode=rule == "AdamW")


def _optimi(rule: str) -> Factory | None:
    name = "SGD" if rule == "Momentum" else rule  # optimi has no Nesterov momentum.
    return getattr(importlib.import_module("optimi"), name, None)


def _flashoptim(rule: str) -> Factory | None:
    name, spelling = _SGD_SPELLING.get(rule, (rule, {}))
    flash = getattr(importlib.import_module("flashoptim"), f"Flash{name}", None)
    # By default it quantises the state, which is a different update.
    exact = {"quantize": False, "compress_state_dict": False, "master_weight_bits": None}
    return partial(flash, **spelling, **exact) if flash else None


_LIBRARIES = {
    "deepspeed": ("cpu", _deepspeed),
    "optimi": ("cuda", _optimi),
    "flashoptim": ("cuda", _flashoptim),
}

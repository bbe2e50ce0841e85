"""The keyword options that every fused optimizer takes."""

import inspect
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

import torch

from torchgd.compiler.codecs import parse_state_dtype
from torchgd.compiler.wrappers import check_decay, check_limit
from torchgd.language.group import is_sequence

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_NUMBER_OR_FLAG = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", re.IGNORECASE)


# NotRequired repeats total=False for LightningCLI: jsonargparse 4 reads only the former.
class Extras(TypedDict, total=False):
    """The options that torch.optim lacks."""

    max_grad_norm: NotRequired[float | None]
    """Scale the gradients, as they are read, so that their global norm is at most this."""
    skip_nonfinite: NotRequired[bool]
    """Change nothing when a gradient holds NaN or inf."""
    norm_group: NotRequired["ProcessGroup | Literal['world'] | None"]
    """The processes that each hold a part of the parameters, as plain tensors."""
    ema_decay: NotRequired[float | torch.Tensor | None]
    """Keep a moving average of the weights, which `averaged()` puts into the model."""
    master_weights: NotRequired[bool]
    """Keep the low bits that 16-bit weights lack."""
    state_dtype: NotRequired[torch.dtype | None]
    """Store the state as torch.float32, torch.bfloat16 or torch.int8."""
    step_in_backward: NotRequired[bool]
    """Step parameters as their gradients become ready, and free the gradients."""


class Options(Extras, total=False):
    """The extras, and the options that torch.optim's classes have in common."""

    maximize: NotRequired[bool]
    """Ascend the gradient."""
    fused: NotRequired[bool | None]
    """False uses plain torch operations. True also takes over GradScaler's unscaling."""
    foreach: NotRequired[bool | None]
    """Accepted and stored."""
    capturable: NotRequired[bool]
    """Allow capture in a CUDA graph."""
    differentiable: NotRequired[bool]
    """Let autograd through the step."""


def turned_on(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what is at its default.

    torch.distributed.checkpoint refuses a checkpoint that lacks one of a group's keys, so a
    key that torch.optim does not have appears only once it is asked for.
    """
    return {
        name: value
        for name, value in options.items()
        if value is not None and (value is not False or name == "fused")
    }


def pop_step_in_backward(options: Any) -> bool:
    """It says how this process runs the step, so it is in no group and in no checkpoint."""
    if not isinstance(wanted := options.pop("step_in_backward", None), bool | None):
        raise TypeError(f"step_in_backward must be True or False, not {wanted!r}")
    return bool(wanted)


def defaults_like(twin: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The `defaults` for a constructor's `locals()`, checked and named by torch's own class."""
    given = {
        k: v for k, v in arguments.items() if k not in ("self", "params", "extras", "__class__")
    }
    refuse_text(given)
    known = inspect.signature(twin).parameters
    shared = {name: given.pop(name) for name in known if name in given}
    return twin([{"params": []}], **shared).defaults | turned_on(given)


def check_options(options: Mapping[str, Any]) -> None:
    parse_state_dtype(options.get("state_dtype"))
    check_limit(options.get("max_grad_norm"))
    if options.get("step_in_backward"):
        raise ValueError(
            "step_in_backward is an argument of the optimizer, not a group's option. "
            "ZeroRedundancyOptimizer, which makes it one, cannot step in backward."
        )
    check_decay(options.get("ema_decay"))
    if options.get("fused") and options.get("differentiable"):
        raise RuntimeError("`fused` does not support `differentiable`")
    if options.get("fused") and options.get("foreach"):
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")


def refuse_text(options: Mapping[str, Any]) -> None:
    """YAML reads 1e-3 as a string, and the string "false" is true."""
    for name, option in options.items():
        for part in option if isinstance(option, tuple | list) else [option]:
            if isinstance(part, str) and _NUMBER_OR_FLAG.fullmatch(part):
                raise TypeError(f"{name} holds the string {part!r}; give a number or a bool")


def check_non_negative(**numbers: Any) -> None:
    refuse_text(numbers)
    for name, number in numbers.items():
        if not number >= 0:
            raise ValueError(f"Invalid {'learning rate' if name == 'lr' else name}: {number}")


def check_positive(**numbers: Any) -> None:
    refuse_text(numbers)
    for name, number in numbers.items():
        if not number > 0:
            raise ValueError(f"Invalid {name}: {number}; it must be above 0")


def check_betas(betas: Any) -> None:
    refuse_text({"betas": betas})
    if not is_sequence(betas) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"Invalid betas: {betas}; they are two numbers in [0, 1)")

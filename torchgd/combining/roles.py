"""Which of a model's parameters are hidden matrices, filters or stacks of experts."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# A bare Parameter has only its name to tell what it is. In doubt, AdamW is the safe choice.
MATRIX_NAME = re.compile(r"weight|kernel|lora|proj|^w\d*$|^w_?[qkvo]$", re.IGNORECASE)
TABLE_NAME = re.compile(r"bias|emb|token|(^|_)pos(ition|itional)?(_|$)", re.IGNORECASE)
TABLE_OR_NORM_CLASS = re.compile(r"(Embedding|Norm(\dd)?)$")
HEAD_NAME = re.compile(r"(^|\.)(head|lm_head|classifier)$")
ADAPTER_NAME = re.compile(r"lora_|adapter", re.IGNORECASE)


class Use(NamedTuple):
    """One place where a model holds a parameter. A tied parameter has several."""

    name: str
    layer: nn.Module
    attribute: str
    param: Tensor


def uses(model: nn.Module) -> Iterator[Use]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, param in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        # A wrapper may leave itself out of its parameters' names, as activation checkpointing does.
        layer = modules[path] if path in modules else model.get_submodule(path)
        if isinstance(layer, ParametrizationList):  # at <layer>.parametrizations.<attribute>
            *parents, _, attribute = path.split(".")
            layer = model.get_submodule(".".join(parents))
        elif isinstance(layer, nn.ParameterList | nn.ParameterDict):
            attribute = f"{path.rpartition('.')[2]}_{attribute}"
        yield Use(name, _holder(layer, param), attribute, param)


def kind_by_shape(use: Use) -> str:
    """The `kind` of Muon's group that can take the parameter."""
    if use.param.ndim <= 2:
        return "matrix"
    return "filter" if isinstance(use.layer, CONVOLUTIONS) else "experts"


def is_hidden(use: Use) -> bool:
    """Whether it is for Muon, unless it belongs to the head."""
    layer, param = use.layer, use.param
    if not param.is_floating_point() or sum(size > 1 for size in param.shape) < 2:
        return False
    is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag) or TABLE_NAME.search(use.attribute)
    if is_table or TABLE_OR_NORM_CLASS.search(type(layer).__name__) or _embeds_patches(layer):
        return False
    if kind_by_shape(use) == "experts":
        is_named = "expert" in f"{use.name} {type(layer).__name__}".lower()
        return is_named and param.ndim == 3 and min(param.shape[1:]) > 1
    return bool(MATRIX_NAME.search(use.attribute))


def heads(model: nn.Module) -> list[nn.Module]:
    """The layers that make the output, each with any adapters on it."""
    declared = []
    for module in model.modules():
        with suppress(AttributeError, NotImplementedError):
            declared.append(module.get_output_embeddings())  # type: ignore[operator]
    if found := [head for head in declared if isinstance(head, nn.Module)]:
        return found
    # PEFT puts a layer, as base_layer, beside its adapters.
    layers = [
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if _is_layer(module) and not ADAPTER_NAME.search(name)
    ]
    names = list(filter(HEAD_NAME.search, layers))
    if not names and layers and not _is_in_repeated_block(model, layers[-1]):
        names = layers[-1:]
    return list(map(model.get_submodule, names))


def _holder(layer: nn.Module, param: Tensor) -> nn.Module:
    """The layer itself, or the one that it wraps."""
    if any(p is param for p in layer.parameters(recurse=False)):
        return layer
    children = list(layer.children())
    is_wrapper = len(children) == 1 and "parametrizations" not in dict(layer.named_children())
    return _holder(children[0], param) if is_wrapper else layer


def _embeds_patches(layer: nn.Module) -> bool:
    """Whether it cuts an image, which has few channels, into patches that do not overlap."""
    if not isinstance(layer, nn.Conv2d | nn.Conv3d):
        return False
    return layer.in_channels <= 4 and layer.stride == layer.kernel_size and layer.stride[-1] > 1


def _is_layer(module: nn.Module) -> bool:
    # Conv1D is GPT-2's Linear.
    return isinstance(module, (nn.Linear, *CONVOLUTIONS)) or type(module).__name__ == "Conv1D"


def _is_in_repeated_block(model: nn.Module, name: str) -> bool:
    """A model that ends so has no head, or uses its embedding as one."""
    parts = name.split(".")
    above = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) - 1))
    return any(isinstance(module, nn.ModuleList) for module in above)

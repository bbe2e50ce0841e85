"""The base class: torch.optim's contract around a rule."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar, Unpack, cast, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd import checkpoint, compat
from torchgd.checkpoint_in_place import keep_captured_tensors
from torchgd.compiler.wrappers import Setting
from torchgd.hooks import with_hooks_when_watched
from torchgd.language import Group, State, Value
from torchgd.language.rule import Rule
from torchgd.options import Options, check_options, refuse_text, turned_on
from torchgd.runtime import sharding
from torchgd.runtime.engine import Engine
from torchgd.runtime.slot import Slot
from torchgd.runtime.survey import survey

T = TypeVar("T")


class Reading(Generic[T]):
    """A property that gives way to an attribute, since training code may already use its name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, optimizer: Any, owner: type | None = None) -> T:
        return cast(T, self) if optimizer is None else self._read(optimizer)


class FusedOptimizer(torch.optim.Optimizer):
    """An optimizer whose whole step is one pass over all tensors. Subclasses write `rule`.

    Example:
        >>> class SignSGD(FusedOptimizer):
        ...     def __init__(self, params, lr=1e-3, **options):
        ...         super().__init__(params, {"lr": lr}, **options)
        ...
        ...     @staticmethod
        ...     def rule(p, g, state, group):
        ...         return p - group.lr * torchgd.ops.sign(g)
    """

    counts_steps: ClassVar[bool] = True
    """Whether the state has a `step` even when nothing reads it."""
    flushes_state: ClassVar[bool] = False
    """Whether kernels may store subnormal state as zero. An `eps` below 1e-10 forbids it."""
    takes_sparse: ClassVar[bool] = False
    """Whether the rule may skip rows where the gradient, and state that follows it, are zero."""
    _sparse_advice: ClassVar[str] = ""
    _constructing = False

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        """Update `state` and return the new value of one element `p`, whose gradient is `g`."""
        raise NotImplementedError

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "rule" in vars(cls):  # what a parent promises of its rule need not hold for a new one
            for promise in ("flushes_state", "takes_sparse"):
                setattr(cls, promise, vars(cls).get(promise, False))

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        name = type(self).__name__
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        if self.rule is FusedOptimizer.rule or not _is_rule(self.rule):
            raise TypeError(f"{name} needs a @staticmethod rule(p, g, state, group)")
        norm_group = sharding.check_norm_group(options.pop("norm_group", None))
        defaults = defaults | turned_on(options)
        check_options(defaults)
        refuse_text(defaults)

        self._constructing = True
        torch.optim.Optimizer.__init__(self, params, defaults)
        del self._constructing
        _check_disjoint(self.param_groups)
        if defaults.get("fused"):
            setattr(self, compat.TAKES_LOSS_SCALE, True)
        self._start_engine(norm_group, sharding.partitioner(self))
        # Tracing now reports a faulty rule or option at the line that makes the optimizer.
        self._stepper.trace(self.param_groups, Setting.of(self.param_groups))

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...

    @with_hooks_when_watched
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after calling `closure`, if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._fused_step()
        return loss

    @compat.outside_dynamo
    def _fused_step(self) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        inputs = {}
        if grad_scale is not None or found_inf is not None:
            inputs["grad_scale"] = 1 if grad_scale is None else grad_scale
            inputs["found_inf"] = 0 if found_inf is None else found_inf
        self._stepper.step(self.param_groups, self.state, inputs)

    @Reading
    @compat.outside_dynamo
    def grad_norm(self) -> Tensor | None:
        """The last step's global gradient norm, before clipping; None if it took none."""
        return self._stepper.report("grad_norm")

    @Reading
    @compat.outside_dynamo
    def step_skipped(self) -> Tensor:
        """Whether the last step changed nothing because a gradient was not finite."""
        skipped = self._stepper.report("step_skipped")
        return torch.tensor(False) if skipped is None else skipped

    @compat.outside_dynamo
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch compares each new group with all earlier ones, which is quadratic in their number.
        earlier, self.param_groups = self.param_groups, self.param_groups[-1:]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = earlier
        check_options(param_group)
        if not self._constructing:
            _check_disjoint([*earlier, param_group])
        earlier.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state and options, as tensors and plain values."""
        return checkpoint.with_plain_values(super().state_dict())

    def torch_state_dict(self) -> dict[str, Any]:
        """`state_dict()` without what torch.optim's class of the same name does not know."""
        return checkpoint.for_torch(self.state_dict(), self.counts_steps)

    @compat.outside_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a checkpoint of ours or torch's. A wrong one is refused and changes nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected what state_dict() returns, not {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in compat.load_hooks(self, "pre"):
            if (replacement := pre_hook(self, state_dict)) is not None:
                state_dict = replacement
        # Later steps could not write to inference tensors. Leaving that mode turns gradients on.
        records = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            restored = checkpoint.restore(
                state_dict, self.param_groups, self._stepper.tracer, type(self)
            )
            keep_captured_tensors(restored, self.param_groups, self.state)
            self.__setstate__(restored)
        for post_hook in compat.load_hooks(self, "post"):
            post_hook(self)

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of a 16-bit parameter, with the low bits that `master_weights` keeps."""
        return checkpoint.master_weight(param, self.state.get(param, {}))

    def __getstate__(self) -> dict[str, Any]:
        scales = getattr(self, compat.TAKES_LOSS_SCALE, False)
        ours = {"_stepper": self._stepper.settings(), compat.TAKES_LOSS_SCALE: scales}
        return super().__getstate__() | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        settings: Any = vars(self).get("_stepper", (None, None))
        if not isinstance(settings, Engine):
            self._start_engine(sharding.named_group(settings[0]), settings[1])

    def _start_engine(self, norm_group: Any, partitioner: str | None) -> None:
        promises = self.counts_steps, self.flushes_state, self._refusal
        rule = Rule(type(self).__name__, self.rule, self.defaults, *promises)
        self._stepper = Engine(rule, norm_group, partitioner)

    @classmethod
    def _refusal(cls, group: Mapping[str, Any], is_sparse: bool) -> str | None:
        """Why the rule cannot take such a gradient, if it cannot."""
        if not is_sparse:
            return None
        if not cls.takes_sparse:
            return f"{cls.__name__} does not support sparse gradients{cls._sparse_advice}"
        if group.get("weight_decay"):
            return "weight_decay option is not compatible with sparse gradients"
        return None

    def _create_state(self) -> None:
        for slot in self._survey():
            self.state[slot.param].update(slot.complete({}))

    def _survey(self) -> list[Slot]:
        return survey(self._stepper, self.param_groups, self.state)


def _is_rule(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("p", "g", "state", "group")
    except TypeError:
        return False
    return not inspect.ismethod(function)


def _check_disjoint(groups: list[dict[str, Any]]) -> None:
    members = [set(map(id, group["params"])) for group in groups]
    if sum(map(len, members)) != len(set().union(*members)):
        raise ValueError("some parameters appear in more than one parameter group")

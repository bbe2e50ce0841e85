"""The base class: torch.optim's contract around a rule."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar, Unpack, cast, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd import checkpoint
from torchgd.checkpoint_in_place import keep_captured_tensors
from torchgd.engine import sharding
from torchgd.engine.graph import Value
from torchgd.engine.plan import survey
from torchgd.engine.slot import Slot, find_program
from torchgd.engine.stepper import Stepper
from torchgd.engine.tracing import Group, Rule, State
from torchgd.hooks import with_hooks_when_watched
from torchgd.options import Options, check_options, refuse_text, turned_on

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
            self._step_supports_amp_scaling = True
        self._start_engine(norm_group, sharding.partitioner(self))
        # Tracing now reports a faulty rule or option at the line that makes the optimizer.
        context = self._stepper.context(self.param_groups)
        programs = [find_program(context, group, torch.float32, {}) for group in self.param_groups]
        if any(program.needs_norm for program in programs):
            self._stepper.check_norm_is_global()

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

    @torch._disable_dynamo
    def _fused_step(self) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self._stepper.step(self.param_groups, self.state, grad_scale, found_inf)

    @Reading
    @torch._disable_dynamo
    def grad_norm(self) -> Tensor | None:
        """The last step's global gradient norm, before clipping; None if it took none."""
        return self._stepper.grad_norm()

    @Reading
    @torch._disable_dynamo
    def step_skipped(self) -> Tensor:
        """Whether the last step changed nothing because a gradient was not finite."""
        return self._stepper.skipped()

    @torch._disable_dynamo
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

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a checkpoint of ours or torch's. A wrong one is refused and changes nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected what state_dict() returns, not {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            if (replacement := pre_hook(self, state_dict)) is not None:
                state_dict = replacement
        context = self._stepper.context(self.param_groups)
        # Later steps could not write to inference tensors. Leaving that mode turns gradients on.
        records = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            restored = checkpoint.restore(state_dict, self.param_groups, context, type(self))
            keep_captured_tensors(restored, self.param_groups, self.state)
            self.__setstate__(restored)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of a 16-bit parameter, with the low bits that `master_weights` keeps."""
        return checkpoint.master_weight(param, self.state.get(param, {}))

    def __getstate__(self) -> dict[str, Any]:
        scales = getattr(self, "_step_supports_amp_scaling", False)
        ours = {"_stepper": self._stepper.settings(), "_step_supports_amp_scaling": scales}
        return super().__getstate__() | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        settings: Any = vars(self).get("_stepper", (None, None))
        if not isinstance(settings, Stepper):
            self._start_engine(sharding.named_group(settings[0]), settings[1])

    def _start_engine(self, norm_group: Any, partitioner: str | None) -> None:
        name, sparse = type(self).__name__, (self.takes_sparse, self._sparse_advice)
        rule = Rule(name, self.rule, self.defaults, self.counts_steps, self.flushes_state, *sparse)
        self._stepper = Stepper(rule, norm_group, partitioner)

    def _create_state(self) -> None:
        for slot in self._survey():
            self.state[slot.param].update(slot.complete({}))

    def _survey(self) -> list[Slot]:
        context = self._stepper.context(self.param_groups)
        return survey(self.param_groups, self.state, context, everything=True)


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

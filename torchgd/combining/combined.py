"""One optimizer whose groups follow different rules."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, Unpack

from torch import Tensor

from torchgd import compat
from torchgd.averaging.averages import Averages
from torchgd.backward.options import check_allowed
from torchgd.combining import admission, checkpoints, momentum
from torchgd.combining.membership import MemberEngine, MemberState, on_behalf
from torchgd.compiler.tracers import MEMBER, Tracers
from torchgd.compiler.wrappers import Setting
from torchgd.engine_optimizer import EngineOptimizer
from torchgd.optimizer import FusedOptimizer
from torchgd.options import Options, check_options, pop_step_in_backward, refuse_text, turned_on
from torchgd.runtime import sharding
from torchgd.runtime.engine import Engine
from torchgd.runtime.slot import Groups


class Combined(EngineOptimizer):
    """Fused optimizers as one: one norm, one verdict on skipping, one checkpoint.

    It takes over the members' groups and state. Each group's "member" is the position of its
    optimizer in `members`. The options hold for every member that does not set them itself.

    Example:
        >>> optimizer = Combined(Muon(matrices), AdamW(rest), max_grad_norm=1.0)
    """

    members: tuple[FusedOptimizer, ...]

    def __init__(self, *members: FusedOptimizer, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(
                f"Combined() got an unexpected keyword argument {min(unknown)!r}; "
                "a rule's own arguments go to its member"
            )
        norm_group = sharding.check_norm_group(options.pop("norm_group", None))
        in_backward = pop_step_in_backward(options)
        common = turned_on(options)
        check_options(common)
        refuse_text(common)
        admission.check_members(members, common)
        norm_group = admission.common_norm_group(members, norm_group)
        partitioner = next(filter(None, (member._stepper.partitioner for member in members)), None)

        # The members change only once everything has been checked, on copies.
        defaults = [
            (m.defaults, admission.inherited(m.defaults, m.defaults, common)) for m in members
        ]
        groups = [
            (group, admission.inherited(group, member.defaults, common) | {MEMBER: position})
            for position, member in enumerate(members)
            for group in member.param_groups
        ]
        copies = [group | added for group, added in groups]
        engine = _engine(members, norm_group, partitioner)
        engine.trace(copies, Setting.of(copies))
        if in_backward:
            check_allowed(engine, copies)
        for own, added in (*defaults, *groups):
            own.update(added)

        rate = [{"lr": member.defaults["lr"]} for member in members if "lr" in member.defaults]
        self.__setstate__(
            {
                "members": members,
                "defaults": next(iter(rate), {}) | momentum.cycled_default(members) | common,
                "param_groups": [group for group, _ in groups],
                "state": _joint_state(members),
                "_stepper": (sharding.group_name(norm_group), partitioner),
                compat.TAKES_LOSS_SCALE: all(member.defaults.get("fused") for member in members),
            }
        )
        self._take_charge(in_backward)

    def train(self) -> None:
        """Call `train()` of the members that have it."""
        for member in reversed(self._members_with("train")):
            member.train()

    def eval(self) -> None:
        """Call `eval()` of the members that have it."""
        for member in self._members_with("eval"):
            member.eval()

    @contextmanager
    def base_point(self) -> Iterator[None]:
        """Enter `base_point()` of the members that have it."""
        with ExitStack() as stack:
            for member in self._members_with("base_point"):
                stack.enter_context(member.base_point())
            yield

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of a 16-bit parameter, with the low bits that `master_weights` keeps."""
        self._hand_out()
        owners = (g[MEMBER] for g in self.param_groups if any(p is param for p in g["params"]))
        return self.members[next(owners, 0)].master_weight(param)

    @compat.outside_dynamo
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the member whose position is `param_group["member"]`."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        member = self.members[self._position(param_group)]
        limit = self.defaults.get("max_grad_norm")
        if param_group.get("max_grad_norm", limit) != limit:
            raise ValueError("a group of a Combined cannot have a max_grad_norm of its own")
        self._hand_out()
        try:
            with on_behalf(member):
                member.add_param_group(param_group)
            admission.check_owners(self.members)
            self.param_groups.append(param_group)
        finally:
            self._hand_out()

    @compat.outside_dynamo
    def state_dict(self) -> dict[str, Any]:
        """All members' state and options, as one optimizer's."""
        for pre_hook in compat.save_hooks(self, "pre"):
            pre_hook(self)
        self._hand_out()
        parts = [member.state_dict() for member in self.members]
        state_dict = checkpoints.join(parts, self.param_groups, self.state)
        for post_hook in compat.save_hooks(self, "post"):
            if (replacement := post_hook(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def __getstate__(self) -> dict[str, Any]:
        self._hand_out()
        return super().__getstate__() | {"members": self.members}

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._hand_out()
        parts, loose = checkpoints.split(state_dict, self.param_groups, len(self.members))
        loose, pairs = deepcopy(loose), list(zip(self.members, parts, strict=True))
        if any(group.get("capturable") for group in self.param_groups):
            for member, part in pairs:  # these load in place, which a later refusal cannot undo
                member._restore(part)
        try:
            for member, part in pairs:
                with on_behalf(member):
                    member.load_state_dict(part)
            groups = [member.param_groups for member in self.members]
            states = _joint_state(self.members) | loose
            # In place, since `self` may be Lightning's wrapper, which forwards no assignment.
            self.param_groups[:] = checkpoints.interleave(groups, self.param_groups)
            self.state.clear()
            self.state.update(states)
        finally:
            self._hand_out()

    def _fused_step(self) -> None:
        self._prepare_step()
        super()._fused_step()

    @compat.outside_dynamo
    def _prepare_step(self) -> None:
        self._hand_out()
        for member in self.members:
            member._check_can_step()

    def _start_engine(self, norm_group: Any, partitioner: str | None) -> None:
        self._stepper = _engine(self.members, norm_group, partitioner)
        self._averages = Averages()
        for member in self.members:
            member._stepper = MemberEngine(member._stepper, self._stepper)
            member._averages = self._averages
        self._hand_out()

    def _hand_out(self) -> None:
        """Show each member its part of the groups and the state, which anyone may have replaced."""
        parts: list[Groups] = [[] for _ in self.members]
        for group in self.param_groups:
            parts[self._position(group)].append(group)
        for member, groups in zip(self.members, parts, strict=True):
            member.param_groups = groups
            member.state = MemberState(self.state, groups)  # type: ignore[assignment]
            momentum.follow_cycle(member)

    def _members_with(self, method: str) -> list[Any]:
        self._hand_out()
        return [member for member in self.members if hasattr(member, method)]

    def _position(self, group: dict[str, Any]) -> int:
        position = group.get(MEMBER)
        if type(position) is int and 0 <= position < len(self.members):
            return position
        choices = ", ".join(f"{i} for {type(m).__name__}" for i, m in enumerate(self.members))
        raise ValueError(
            f"a group of a Combined needs the key {MEMBER!r} ({choices}), but it has {position!r}"
        )


def _engine(
    members: tuple[FusedOptimizer, ...], norm_group: Any, partitioner: str | None
) -> Engine:
    tracers = Tracers(tracer for member in members for tracer in member._stepper.tracers)
    return Engine(tracers, norm_group, partitioner)


def _joint_state(members: tuple[FusedOptimizer, ...]) -> defaultdict[Any, Any]:
    return defaultdict(dict, (item for member in members for item in member.state.items()))

"""Random rules, layouts and sequences of user actions always match torch."""

import math
from copy import deepcopy

import pytest
import torch
from support import TWINS, Pair
from torch.nn import Parameter

pytest.importorskip("hypothesis")
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

GUARD, PADDING = 12345.0, 20

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 5, 17]), max_size=3)
actions = st.sampled_from(
    ["step", "step", "drop", "move parameter", "move state", "add group", "reload", "change lr"]
)


class Arena:
    """Hands out tensors with random strides and offsets, each inside guard values."""

    def __init__(self, draw):
        self.draw, self.placed = draw, []

    def place(self, values):
        order = self.draw(st.permutations(range(values.dim())))
        gap, offset = self.draw(st.sampled_from([1, 1, 2])), self.draw(st.integers(0, 3))
        strides = [0] * values.dim()
        for rank, dim in enumerate(order):
            strides[dim] = gap * math.prod(max(values.shape[d], 1) for d in order[:rank])
        memory = values.new_full((gap * values.numel() + 2 * PADDING,), GUARD)
        view = (values.shape, strides, PADDING - offset)
        self.placed.append((memory, view))
        return memory.as_strided(*view).copy_(values.detach())

    def assert_guards_untouched(self):
        for memory, view in self.placed:
            outside = memory.clone()
            outside.as_strided(*view).fill_(GUARD)
            assert (outside == GUARD).all()


def test_any_sequence_of_actions_matches_torch(backend):
    @settings(
        max_examples=15 if backend.is_interpreted else 120,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        arena = Arena(data.draw)
        name, options = data.draw(st.sampled_from(TWINS))

        def new_parameter():
            values = torch.randn(data.draw(shapes), dtype=torch.float64, device=backend.device)
            return Parameter(arena.place(values))

        pair = Pair(backend, name, [new_parameter(), new_parameter()], **options)
        for action in data.draw(st.lists(actions, min_size=3, max_size=10)):
            p = pair.params[data.draw(st.integers(0, len(pair.params) - 1))]
            if action == "move parameter":
                p.data = arena.place(p)
            elif action == "move state":
                state = pair.ours.state.get(p, {})
                state.update({key: arena.place(value) for key, value in state.items()})
            elif action == "add group":
                pair.params.append(new_parameter())
                pair.copies.append(Parameter(pair.params[-1].detach().clone()))
                pair.ours.add_param_group({"params": pair.params[-1], "lr": 0.03})
                pair.oracle.add_param_group({"params": pair.copies[-1], "lr": 0.03})
                if name == "Adagrad":  # older releases of torch make its state only on construction
                    fresh = torch.optim.Adagrad(pair.copies[-1:], **options)
                    pair.oracle.state.update(fresh.state)
            elif action == "reload":
                pair.ours.load_state_dict(deepcopy(pair.ours.state_dict()))
            elif action == "change lr":
                for optimizer in (pair.ours, pair.oracle):
                    optimizer.param_groups[-1]["lr"] *= 0.5
            grads = [arena.place(torch.randn_like(q)) for q in pair.params]
            if action == "drop":
                grads = [None if q is p else g for q, g in zip(pair.params, grads, strict=True)]
            if name == "Adafactor":  # torch's divides by the size of an empty weight
                grads = [g if q.numel() else None for q, g in zip(pair.params, grads, strict=True)]
            pair.step(grads)
        pair.assert_agree()
        arena.assert_guards_untouched()

    check()

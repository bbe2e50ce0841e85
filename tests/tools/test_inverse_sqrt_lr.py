from functools import partial

import pytest
import torch

from torchgd import lr_scheduler
from torchgd.lr_scheduler import (
    ChainedScheduler,
    ExponentialLR,
    InverseSqrtLR,
    LinearLR,
    SequentialLR,
)


def sgd(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in rates])


def rates(scheduler, steps, group=0):
    seen = []
    for _ in range(steps):
        seen.append(float(scheduler.optimizer.param_groups[group]["lr"]))
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def exactly(values):
    return pytest.approx(values, rel=1e-13)


@pytest.mark.parametrize(("group", "start"), [(0, 0.5), (1, 3.0)])
def test_each_group_decays_from_its_own_rate(group, start):
    seen = rates(InverseSqrtLR(sgd(0.5, 3.0)), 1000, group)
    assert seen == exactly([start / (k + 1) ** 0.5 for k in range(1000)])


def test_a_tensor_rate_changes_in_place():
    lr = torch.tensor(1.0, dtype=torch.float64)
    rates(InverseSqrtLR(sgd(lr)), 3)
    assert lr.item() == exactly(0.5)


def test_it_resumes_from_a_checkpoint():
    first, second = InverseSqrtLR(sgd(1.0)), InverseSqrtLR(sgd(1.0))
    rates(first, 5)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(first.state_dict())
    assert rates(second, 5) == rates(first, 5)


def test_it_follows_a_warm_up():
    optimizer = sgd(1.0)
    stages = [LinearLR(optimizer, 0.5, total_iters=2), InverseSqrtLR(optimizer)]
    seen = rates(SequentialLR(optimizer, stages, [2]), 6)
    assert seen == exactly([0.5, 0.75, 1, 2**-0.5, 3**-0.5, 0.5])


def test_it_multiplies_with_another_schedule():
    optimizer = sgd(1.0)
    both = ChainedScheduler([ExponentialLR(optimizer, 0.5), InverseSqrtLR(optimizer)])
    assert rates(both, 5) == exactly([0.5**k / (k + 1) ** 0.5 for k in range(5)])


@pytest.mark.parametrize("name", torch.optim.lr_scheduler.__all__)
def test_every_scheduler_of_torch_is_exported(name):
    assert name in lr_scheduler.__all__
    assert getattr(lr_scheduler, name) is getattr(torch.optim.lr_scheduler, name)


def test_it_resumes_from_last_epoch():
    first = InverseSqrtLR(sgd(1.0))
    rates(first, 3)
    assert rates(InverseSqrtLR(first.optimizer, last_epoch=2), 2) == exactly([0.5, 5**-0.5])


@pytest.mark.parametrize("make", [float, lambda lr: torch.tensor(lr, dtype=torch.float64)])
@pytest.mark.parametrize("steps_taken", [0, 120])
def test_it_resumes_from_its_own_state_alone(make, steps_taken):
    first, second = InverseSqrtLR(sgd(make(1.0))), InverseSqrtLR(sgd(make(1.0)))
    rates(first, 98)
    rates(second, steps_taken)
    second.load_state_dict(first.state_dict())
    assert rates(second, 2) == exactly([99**-0.5, 0.1])


@pytest.mark.parametrize("steps", [1, 3, 5])
@pytest.mark.parametrize("join", [ChainedScheduler, partial(SequentialLR, milestones=[3])])
def test_loading_keeps_the_rate_that_a_later_schedule_gave(join, steps):
    def make():
        optimizer = sgd(1.0)
        stages = [InverseSqrtLR(optimizer), ExponentialLR(optimizer, 0.5)]
        return join(optimizer=optimizer, schedulers=stages)

    first, second = make(), make()
    rates(first, steps)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(first.state_dict())
    assert rates(second, 4) == rates(first, 4)

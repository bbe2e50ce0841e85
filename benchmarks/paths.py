"""Every other way into the optimizer, each against torch's best path that gives the right answer.

The rule is AdamW unless a row names another.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

import torchgd
from benchmarks.contenders import OURS, Factory, contenders, in_groups, ours, torchs
from benchmarks.race import TOLERANCE, TOLERANCE_16_BIT, Action, Race, step
from benchmarks.report import Report, Row, argument_parser, find_models, progress
from torchgd.selftest.rules import on_fp32_copy
from torchgd.selftest.trial import Workload

Contenders = dict[str, Factory]


class Case(NamedTuple):
    """How a path differs from a plain fp32 step."""

    workload: Callable[[Workload], Workload] = lambda plain: plain
    contenders: Callable[[Contenders], Contenders] = lambda plain: plain
    action: Action = step
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    rule: str = "AdamW"
    tolerance: float = TOLERANCE


def each_tensor(convert: Callable[[Tensor], Tensor]) -> Callable[[Workload], Workload]:
    return lambda workload: workload.map(convert)


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def with_gaps(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def transposed_gradients(workload: Workload) -> Workload:
    gradients = [g.transpose(0, -1).contiguous().transpose(0, -1) for g in workload.gradients]
    return replace(workload, gradients=gradients)


def a_changing_two_thirds(step: int, tensors: int) -> list[int]:
    return [index for index in range(tensors) if (index + step) % 3]


def sparse_embedding(plain: Workload) -> Workload:
    """A table of 100,000 rows, one in a hundred of which has a gradient."""
    table = Workload.random([(100_000, 64)], plain.weights[0].device.type)
    (gradient,) = table.gradients
    gradient[torch.arange(len(gradient)) % 100 != 0] = 0
    return replace(table, gradients=[gradient.to_sparse(sparse_dim=1)])


def sharded(workload: Workload) -> Workload:
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh(workload.weights[0].device.type, (1,))
    return workload.map(lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)]))


def sixteen_bit(dtype: torch.dtype) -> Case:
    return Case(
        lambda workload: workload.to(dtype),
        lambda plain: {"torch on an fp32 copy": on_fp32_copy(torchs("AdamW", fused=True)), **plain},
        tolerance=TOLERANCE_16_BIT,
    )


def group_per_tensor(plain: Contenders) -> Contenders:
    def build(make: Factory, params: list[Tensor]) -> Optimizer:
        return in_groups(make, len(params))(params)

    return {name: partial(build, make) for name, make in plain.items()}


def unfused(plain: Contenders) -> Contenders:
    """What `fused=False` selects, on either side."""
    rivals = {name: make for name, make in plain.items() if name != "torch fused"}
    return rivals | {OURS: ours("AdamW", fused=False)}


def step_and_schedule(optimizer: Optimizer) -> Callable[[], object]:
    """OneCycleLR rewrites both the learning rate and the betas."""
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-3, total_steps=10**6)

    def both() -> None:
        optimizer.step()
        schedule.step()

    return both


def load_checkpoint(optimizer: Optimizer) -> Callable[[], object]:
    return partial(optimizer.load_state_dict, copy.deepcopy(optimizer.state_dict()))


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def one_rank() -> Iterator[None]:
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


CASES = {
    "fp32": Case(),
    "fp64": Case(each_tensor(Tensor.double)),
    "bf16": sixteen_bit(torch.bfloat16),
    "fp16": sixteen_bit(torch.float16),
    "complex": Case(each_tensor(lambda tensor: torch.complex(tensor, -tensor))),
    "sparse_sgd": Case(sparse_embedding, rule="SGD"),
    "sparse_adagrad": Case(sparse_embedding, rule="Adagrad"),
    "channels_last": Case(each_tensor(channels_last)),
    "strided_weights": Case(each_tensor(with_gaps)),
    "transposed_gradients": Case(transposed_gradients),
    "group_per_tensor": Case(contenders=group_per_tensor),
    "intermittent_gradients": Case(partial(replace, active=a_changing_two_thirds)),
    "scheduler": Case(action=step_and_schedule),
    "one_thread": Case(context=one_thread),
    "fsdp2_shards": Case(sharded, context=one_rank),
    "fused_false": Case(contenders=unfused),
    "zero_grad": Case(action=lambda optimizer: optimizer.zero_grad),
    "zero_grad_in_place": Case(action=lambda optimizer: partial(optimizer.zero_grad, False)),
    "state_dict": Case(action=lambda optimizer: optimizer.state_dict),
    "load_state_dict": Case(action=load_checkpoint),
}


def measure(case: Case, plain: Workload, device: str, seconds: float) -> Row:
    with case.context():
        makers = case.contenders(contenders(case.rule, device))
        race = Race.on(case.workload(plain), makers, case.tolerance)
        backends = {row.backend for row in torchgd.explain(race.trials[OURS].optimizer)}
        return {"backend": ", ".join(sorted(backends)), **race.run(seconds, case.action).columns()}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="efficientnet_b0", help="default: %(default)s")
    parser.add_argument("--paths", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    plain = Workload.random(find_models([args.model])[args.model], args.device)
    report = Report("paths", args)
    rows = []
    for name in args.paths:
        progress(name)
        row = measure(CASES[name], plain, args.device, seconds=0 if args.quick else 2)
        rows.append({"path": name, **row})
    report.add(f"{args.model}: {len(plain.weights)} tensors, {plain.elements:,} elements", rows)


if __name__ == "__main__":
    main()

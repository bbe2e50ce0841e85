"""Rules with reductions, sizes and matrix functions on shards, against the same in one process."""

import math
import os
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import TIMEOUT, Ranks, on_both_ranks
from rules import EveryState, SmallMuon, assert_within, optimizer_for, recorder
from support import EVERY_CLASS
from test_distributed import NUMBA, every_backend, mesh, network, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import torchgd
from torchgd import ops
from torchgd.optimizers import muon
from torchgd.optimizers.points import set_mode
from torchgd.runtime import gathering

pytestmark = pytest.mark.ecosystem

# Even shards, uneven ones, and a rank left with nothing, along each dimension.
SHAPES = [(4, 6), (5, 3), (1, 3), (3, 1), (3, 2, 5)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pair = Ranks(tmp_path_factory)
    yield pair
    pair.stop()


def spread(tensor, placement):
    tensor = tensor.detach().clone()
    return tensor if placement is None else distribute_tensor(tensor, mesh(), [placement])


class Run:
    """The same weights and gradients, however they are placed. None is a plain tensor."""

    def __init__(self, backend, cls, layouts):
        torch.manual_seed(0)
        self.layouts = layouts
        self.model = nn.ParameterList(spread(torch.randn(shape), how) for shape, how in layouts)
        self.optimizer = backend.make(cls, self.model.parameters())

    def train(self, batches):
        for batch in batches:
            torch.manual_seed(batch)
            for p, (shape, how) in zip(self.model, self.layouts, strict=True):
                p.grad = spread(-1 - torch.rand(shape), how)  # an empty shard's 0 would be largest
            self.optimizer.step()
        return self

    def contents(self):
        shared = self.optimizer.param_groups[0].items()
        found = {key: value.clone() for key, value in shared if torch.is_tensor(value)}
        for i, p in enumerate(self.model):
            for key, tensor in {"weight": p, **self.optimizer.state.get(p, {})}.items():
                found[i, key] = whole(tensor).clone()
        return found

    def assert_follows(self, oracle):
        actual, expected = self.contents(), oracle.contents()
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_within(actual[key], expected[key], 1e-5, f"{key} of {self.layouts}")


def _sizes_and_totals(p, g, state, group):
    state.sizes = p.numel() + 100 * p.shape[0] + 1000 * p.shape[-1]
    state.count = ops.sum(1) + 100 * ops.sum(1, dim=-2)
    state.tensors = ops.total(ops.norm(g)) + ops.total(p.numel())
    state.rows = ops.total(ops.amax(g, dim=-1))
    state.columns = ops.total(ops.norm(g, dim=-2))
    state.nested = ops.mean(ops.amax(g, dim=-1), dim=-2) + ops.sum(ops.norm(g, dim=-2))
    return p - g / ops.total(g * g / ops.total(abs(g)))


RULES = {
    "whole": recorder(None),
    "rows": recorder(-1),
    "columns": recorder(-2),
    "sizes and totals": optimizer_for(_sizes_and_totals),
    "every state": EveryState,
    "matrix": SmallMuon,
}


@every_backend
@pytest.mark.parametrize("rule", RULES)
@on_both_ranks
def test_shards_give_what_one_process_gives(rule, backend):
    layouts = [(shape, how) for shape in SHAPES for how in (Shard(0), Shard(1))]
    layouts += [((5, 3), Replicate()), ((3, 2, 5), Shard(2)), ((2, 3), None)]
    batches = [0] if backend.is_interpreted else [0, 1]
    ours = Run(backend, RULES[rule], layouts).train(batches)
    plain = [(shape, None) for shape, _ in layouts]
    ours.assert_follows(Run(NUMBA, RULES[rule], plain).train(batches))
    backend.assert_serves(ours.optimizer)


@every_backend
@pytest.mark.parametrize("kind", ["filter", "experts"])
@on_both_ranks
def test_muon_on_shards_gives_what_one_process_gives(kind, backend):
    make = partial(torchgd.Muon, lr=0.1, kind=kind, max_grad_norm=1e3)
    layouts = [(shape, how) for shape in [*SHAPES, (5, 3), (5, 3)] for how in (Shard(0), Shard(1))]
    layouts += [((5, 3), Replicate()), ((3, 2, 5), Shard(2)), ((0, 3), Shard(0))]
    ours = Run(backend, make, layouts).train([0])
    ours.assert_follows(Run(backend, make, [(shape, None) for shape, _ in layouts]).train([0]))
    backend.assert_serves(ours.optimizer)


@on_both_ranks
def test_under_fsdp2_each_matrix_is_orthogonalised_on_one_rank():
    model = nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(5)))
    plain, x = deepcopy(model), torch.randn(8, 7)
    fully_shard(model, mesh=mesh())
    with (
        patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as iteration,
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
    ):
        for each in (model, plain):
            each(x).square().sum().backward()
            torchgd.Muon([{"params": [p]} for p in each.parameters()], lr=0.1).step()
    heights = [len(call.args[0]) for call in iteration.call_args_list]
    assert (heights, exchange.call_count) == ([[3, 2][dist.get_rank()], 5], 2)
    for p, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_within(whole(p), expected, 1e-5)


@pytest.mark.parametrize("shape", [(2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize(
    "hows", [(Replicate(), Shard(0)), (Shard(0), Shard(1)), (Shard(0), Shard(0))], ids=str
)
@on_both_ranks
def test_muon_on_a_mesh_of_two_dimensions(hows, shape):
    plain = [nn.Parameter(torch.randn(5, 3)) for _ in range(3)]
    cut = [nn.Parameter(distribute_tensor(p.detach().clone(), mesh(*shape), hows)) for p in plain]
    for p, twin in zip(plain, cut, strict=True):
        p.grad = torch.randn(5, 3)
        twin.grad = distribute_tensor(p.grad, mesh(*shape), hows)
    for params in (plain, cut):
        torchgd.Muon(params, lr=0.1).step()
    for p, twin in zip(plain, cut, strict=True):
        assert_within(whole(twin), p, 1e-5)


@on_both_ranks
def test_muon_says_why_it_refuses_flat_parameters():
    with pytest.raises(ValueError, match="FullyShardedDataParallel"):
        torchgd.Muon(flat_model(use_orig_params=True).parameters())


@on_both_ranks
def test_matrices_are_gathered_on_every_rank_where_the_placement_is_unknown():
    layouts = [((5, 3), Shard(0)), ((5, 3), Shard(0))]
    with patch.object(gathering, "_cuts", return_value=None):
        ours = Run(NUMBA, SmallMuon, layouts).train([0])
    ours.assert_follows(Run(NUMBA, SmallMuon, layouts).train([0]))


@every_backend
@on_both_ranks
def test_nan_in_one_shard_is_every_ranks_maximum(backend):
    for holder in (0, 1):
        run = Run(backend, RULES["whole"], [((4, 6), Shard(0))]).train([0])
        [p] = run.model
        if dist.get_rank() == holder:
            p.grad.to_local()[0, 0] = math.nan
        run.optimizer.step()
        assert whole(run.optimizer.state[p]["amax"]).isnan()
    backend.assert_serves(run.optimizer)


@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [(Shard(0), Shard(0)), (Shard(0), Shard(1)), (Shard(1), Replicate())],
    ids=str,
)
@on_both_ranks
def test_row_column_and_shared_state_go_through_dcp(saved_as, loaded_as, tmp_path):
    def state_of(run):
        return dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True))

    unbroken, resumed = (
        Run(NUMBA, EveryState, [(shape, how) for shape in SHAPES]) for how in (saved_as, loaded_as)
    )
    dcp.save(state_of(unbroken.train([0, 1])), checkpoint_id=tmp_path)
    dcp.load(loaded := state_of(resumed), checkpoint_id=tmp_path)
    parts = {f"{key}_state_dict": part for key, part in loaded.items()}
    set_state_dict(resumed.model, resumed.optimizer, **parts)
    torch.testing.assert_close(resumed.contents(), unbroken.contents(), rtol=0, atol=0)
    resumed.train([2, 3]).assert_follows(unbroken.train([2, 3]))
    NUMBA.assert_serves(resumed.optimizer)


NEED_THE_SHAPE = {
    "norm": lambda p, g: ops.norm(g),
    "rows": lambda p, g: ops.mean(g, dim=-1),
    "numel": lambda p, g: p.numel(),
    "shape": lambda p, g: p.shape[0],
    "ndim": lambda p, g: p.ndim,
    "matrix": lambda p, g: ops.matrix(torch.clone, g),
}


def flat_model(use_orig_params):
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    model = FullyShardedDataParallel(network(), **options)
    model(torch.ones(8, 6)).sum().backward()
    return model


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("need", NEED_THE_SHAPE)
@on_both_ranks
def test_flat_parameters_are_refused_by_a_rule_that_needs_their_shape(need, use_orig_params):
    mine = optimizer_for(lambda p, g, state, group: p - NEED_THE_SHAPE[need](p, g))
    model = flat_model(use_orig_params)
    with pytest.raises(ValueError, match="FullyShardedDataParallel") as error:
        mine(model.parameters(), norm_group="world").step()
    assert "Mine" in str(error.value)


@on_both_ranks
def test_flat_parameters_serve_a_total_over_elements():
    mine = optimizer_for(lambda p, g, state, group: p - g / ops.total(abs(g)))
    model, copy, x = flat_model(use_orig_params=True), network(), torch.ones(8, 6)
    with pytest.raises(ValueError, match="norm_group="):
        mine(model.parameters()).step()
    optimizer = mine(model.parameters(), norm_group="world")
    optimizer.step()
    copy(x).sum().backward()
    mine(copy.parameters()).step()
    assert_within(model(x), copy(x), 1e-5)
    NUMBA.assert_serves(optimizer)


FROZEN_RANK = """
import sys, torch, torch.distributed as dist, torchgd

rank, rendezvous, on_gpus = int(sys.argv[1]), sys.argv[2], torch.cuda.is_available()
if on_gpus:
    torch.cuda.set_device(rank)
dist.init_process_group(init_method=rendezvous, rank=rank, world_size=2)
for group in "world", dist.new_group(backend="cpu:gloo,cuda:nccl" if on_gpus else "cpu:gloo"):
    p = torch.ones(4, device="cuda" if on_gpus else "cpu", requires_grad=rank == 0)
    if p.requires_grad:
        p.sum().backward()
    optimizer = torchgd.SGD([p], lr=1.0, max_grad_norm=1.0, norm_group=group)
    optimizer.step()
    print(optimizer.grad_norm.item(), round(p[0].item(), 3))
dist.destroy_process_group()
"""


def test_a_rank_with_only_frozen_parameters_joins_when_no_backend_is_named(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if torch.cuda.device_count() < 2:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", FROZEN_RANK, str(rank), (tmp_path / "rendezvous").as_uri()],
            env=environment,
            cwd=Path(torchgd.__file__).parents[1],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    lines = [[line for line in out.splitlines() if "[Gloo]" not in line] for out in outputs]
    assert lines == [2 * ["2.0 0.5"], 2 * ["2.0 1.0"]]


@on_both_ranks
def test_the_norm_spans_shards_that_do_not_require_a_gradient():
    p = distribute_tensor(torch.ones(8), mesh(), [Shard(0)])
    p.grad = torch.ones_like(p)
    optimizer = torchgd.SGD([p], max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(8**0.5)


@pytest.mark.parametrize("name", ["Adafactor", "LAMB", "LARS", "AdamWScheduleFree", "Prodigy"])
@on_both_ranks
def test_a_class_on_shards_follows_one_process_and_resumes_through_dcp(name, tmp_path):
    def state_of(run):
        return dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True))

    cls = partial(getattr(torchgd, name), max_grad_norm=1.0, **dict(EVERY_CLASS)[name])
    shapes = [(5, 3), (1, 3), (3,)]
    unbroken, resumed, plain = (
        Run(NUMBA, cls, [(shape, how) for shape in shapes]) for how in (Shard(0), Shard(0), None)
    )
    for run in (unbroken, plain):
        set_mode(run.train([0, 1, 2]).optimizer, training=False)
    unbroken.assert_follows(plain)
    dcp.save(state_of(unbroken), checkpoint_id=tmp_path)
    dcp.load(loaded := state_of(resumed), checkpoint_id=tmp_path)
    parts = {f"{key}_state_dict": part for key, part in loaded.items()}
    set_state_dict(resumed.model, resumed.optimizer, **parts)
    for run in (unbroken, resumed):
        set_mode(run.optimizer, training=True)
        run.train([3])
    torch.testing.assert_close(resumed.contents(), unbroken.contents(), rtol=0, atol=0)
    NUMBA.assert_serves(resumed.optimizer)


@on_both_ranks
def test_sharded_averages_are_those_of_one_process():
    results = []
    for placement in (None, Shard(0)):
        make = partial(torchgd.AdamW, lr=0.1, ema_decay=0.5)
        run = Run(NUMBA, make, [(shape, placement) for shape in SHAPES])
        targets = [torch.zeros_like(p) for p in run.model]
        follow = torchgd.swa_utils.get_ema_multi_avg_fn(0.5)
        for batch in range(2):
            run.train([batch])
            run.optimizer.zero_grad()
            run.optimizer.step()
            follow([target.detach() for target in targets], list(run.model), None)
        with run.optimizer.averaged():
            averages = [whole(p).clone() for p in run.model]
        results.append([averages, list(map(whole, run.model)), list(map(whole, targets))])
    torch.testing.assert_close(*results, rtol=0, atol=0)

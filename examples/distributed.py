"""Train a small network on several processes, with gradient clipping inside the step.

torchrun --standalone --nproc-per-node 2 examples/distributed.py --strategy fsdp2
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import torchgd


def train(strategy: str, device: torch.device, steps: int) -> tuple[torchgd.Optimizer, list[float]]:
    """Fit a random linear map. Returns the optimizer and this rank's losses."""
    torch.manual_seed(0)
    truth = torch.randn(32, 4, device=device) / 32**0.5
    model: nn.Module = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 4)).to(device)
    if strategy == "fsdp2":
        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)

    optimizer: torchgd.Optimizer
    if strategy == "zero":  # each rank steps only some tensors, so the norm needs the others'
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torchgd.AdamW, lr=3e-3, max_grad_norm=1.0, norm_group="world"
        )
    else:
        optimizer = torchgd.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)

    torch.manual_seed(1 + dist.get_rank())  # each rank draws its own batches
    losses = []
    for _ in range(steps):
        x = torch.randn(64, 32, device=device)
        loss = nn.functional.mse_loss(model(x), x @ truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return optimizer, torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["ddp", "zero", "fsdp2"], default="ddp")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU for each rank")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    enough_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(args.device or ("cuda" if enough_gpus else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    optimizer, losses = train(args.strategy, device, args.steps)
    if dist.get_rank() == 0:
        print(torchgd.explain(optimizer))
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f} in {args.steps} steps")
    dist.destroy_process_group()
    # A device mesh keeps gloo's threads alive, and one that frees a tensor as Python exits aborts.
    time.sleep(0.5)


if __name__ == "__main__":
    main()

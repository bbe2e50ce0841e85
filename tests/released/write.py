"""Write the checkpoints that test_released.py opens, with the torchgd that is on the path.

    python tests/released/write.py tests/released/VERSION

Run it once for each release. A folder that has been committed is never written again.
"""

import sys
from copy import deepcopy
from pathlib import Path

import torch
from torch import bfloat16, float16, float32

import torchgd

CLASSES = {
    "SGD": {"momentum": 0.9, "dampening": 0.3},
    "Adagrad": {"lr_decay": 0.1, "eps": 1e-2, "eps_inside_sqrt": True},
    "Adadelta": {"rho": 0.7, "eps": 1e-2},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adam": {"amsgrad": True, "maximize": True},
    "AdamW": {"weight_decay": 0.3},
    "Adamax": {"weight_decay": 0.1},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"betas": (0.8, 0.9)},
    "ASGD": {"lambd": 0.1, "t0": 1},
    "Rprop": {"etas": (0.3, 1.5)},
    "Momentum": {"momentum": 0.8},
    "NAG": {"momentum": 0.8},
    "NormalizedGD": {},
    "Lion": {"weight_decay": 0.1},
}
MODES = {
    "SGD-bf16": (bfloat16, {}),
    "AdamW-bf16": (bfloat16, {}),
    "AdamW-fp16": (float16, {}),
    "AdamW-bf16-master": (bfloat16, {"master_weights": True, "state_dtype": float32}),
    "AdamW-fp16-master": (float16, {"master_weights": True, "skip_nonfinite": True}),
    "AdamW-narrow-state": (float32, {"state_dtype": bfloat16}),
    "NAG-bf16-master": (bfloat16, {"master_weights": True}),
    "NormalizedGD-bf16-master": (bfloat16, {"master_weights": True}),
}
PICKLES = {
    "AdamW-clipped": (float32, {"max_grad_norm": 0.5, "eps_inside_sqrt": True, "eps": 1e-2}),
    "NAG": (float32, {}),
    "Lion-bf16-master": (bfloat16, {"master_weights": True}),
}


def record(label, dtype, options, save):
    """What `save` makes of an optimizer after three steps, and what the fourth does."""
    name = label.split("-")[0]
    p = torch.nn.Parameter(torch.randn(5).to(dtype))
    optimizer = getattr(torchgd, name)([("w", p)], lr=0.25, **CLASSES[name] | options)
    for _ in range(4):
        p.grad = None
        case = {
            "saved": deepcopy(save(optimizer)),
            "dtype": str(dtype).removeprefix("torch."),
            "weight": p.tolist(),
            "master": optimizer.master_weight(p).tolist(),
            "state": {key: (str(t.dtype), t.tolist()) for key, t in optimizer.state[p].items()},
        }
        p.grad = torch.randn_like(p)
        optimizer.step()
    return case | {"gradient": p.grad.tolist(), "next_weight": p.tolist()}


def main(folder):
    torch.manual_seed(0)
    cases = dict.fromkeys(CLASSES, (float32, {})) | MODES
    state_dicts = {k: record(k, *v, torchgd.FusedOptimizer.state_dict) for k, v in cases.items()}
    pickles = {k: record(k, *v, lambda optimizer: optimizer) for k, v in PICKLES.items()}
    newton = torchgd.Newton([torch.ones(1, requires_grad=True)], 0.5, damping=3, diagonal=True)
    x = torch.tensor([[1.0, 10.0], [3.0, 50.0]])
    tools = {"Newton": newton, "ZScore": torchgd.ZScore().fit(x), "MinMax": torchgd.MinMax().fit(x)}
    folder.mkdir(exist_ok=True)
    torch.save(state_dicts | {k: v.state_dict() for k, v in tools.items()}, folder / "plain.pt")
    torch.save(pickles | tools, folder / "pickled.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

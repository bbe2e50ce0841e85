"""Benchmarks of torchgd beside its rivals. Run them from the checkout, each with `--help`:

python -m benchmarks            step() of every rule on five sets of shapes
python -m benchmarks.precision  clipping, 16-bit and 8-bit modes: speed and memory
python -m benchmarks.averaging  averages of weights, in the step and in a separate model
python -m benchmarks.muon       Muon's step on a transformer's matrices
python -m benchmarks.backward   stepping in backward: peak memory and time of an iteration
python -m benchmarks.quality    16-bit and 8-bit modes: final loss over three seeds
python -m benchmarks.training   whole training on MNIST
python -m benchmarks.latency    fixed costs: tiny steps, the first step, many tensors and groups
python -m benchmarks.runtime    tiny tensors, few gradients among many tensors, column views
python -m benchmarks.sparse     sparse gradients beside torch's
python -m benchmarks.trainer    clipping and the step as Hugging Face's Trainer calls them
python -m benchmarks.paths      other dtypes, layouts and calls
python -m benchmarks.fit        fit beside a hand-written loop
python -m benchmarks.gpu_host   the host's share of a CUDA step, without a GPU
"""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]

# The examples are scripts, not a package, and their MNIST loader and GPT serve here too.
sys.path.append(str(CHECKOUT / "examples"))

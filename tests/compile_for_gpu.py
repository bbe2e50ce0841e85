"""Compiles the Triton kernels without a GPU and prints what it finds in them, as JSON lines.

python tests/compile_for_gpu.py 80 90
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from support import EVERY_CLASS
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import torchgd
from torchgd.engine import signals
from torchgd.engine.backends import triton_kernel, triton_launch

TYPES = {
    "rows": "*i64",
    "owners": "*i64",
    "signals": "*fp64",
    "scratch": "*fp64",
    "row_count": "i32",
}
GUARDED = {"max_grad_norm": 1.0, "skip_nonfinite": True}
CASES = [
    *((name, torch.float32, options) for name, options in EVERY_CLASS),
    ("AdamW", torch.float64, GUARDED),
    ("AdamW", torch.bfloat16, GUARDED),
    ("AdamW", torch.bfloat16, {"master_weights": True}),
    ("AdamW", torch.float16, {}),
    ("AdamW", torch.float16, {"master_weights": True}),
]


def inspect(kernel, constants, capability):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants),
        target=GPUTarget("cuda", capability, 32),
        options=triton_launch.OPTIONS,
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    ptx = compiled.asm["ptx"]
    return {
        "registers": int(usage["REG"]),
        "shared": compiled.metadata.shared,
        "stack": int(usage["STACK"]),
        "wide_loads": len(re.findall(r"ld\.global\.(v4\.[bf]32|v2\.[bf]64)", ptx)),
        "wide_stores": len(re.findall(r"st\.global\.(v4\.[bf]32|v2\.[bf]64)", ptx)),
        "approximate": sorted(set(re.findall(r"(?:sqrt|div)\.(?:approx|full|rn\.ftz)", ptx))),
        "doubles": bool(re.search(r"\b(add|sub|mul|fma|div|sqrt)[a-z.]*\.f64", ptx)),
    }


def main():
    for capability in map(int, sys.argv[1:]):
        for name, dtype, options in CASES:
            [slot] = getattr(torchgd, name)([torch.ones(1, dtype=dtype)], **options)._survey()
            program = slot.program
            passes = {"update": program.kernel_code[1]}
            if program.needs_norm:
                passes["norm"] = signals.squares(dtype)
            case = {"rule": name, "dtype": str(dtype), "options": [*options], "sm": capability}
            constants = triton_launch.prepare_constants(program)
            found = inspect(triton_kernel.prepare, constants, capability)
            print(json.dumps(case | {"pass": "prepare"} | found))
            for kind, code in passes.items():
                constants = triton_launch.sweep_constants(program, code)
                found = inspect(triton_kernel.sweep, constants, capability)
                for op in ("load", "store"):  # 16-byte accesses that a thread's elements need
                    size = sum(i.dtype.itemsize for i in code if i.op == op)
                    found[f"{op}s_needed"] = size * triton_launch.ELEMENTS_PER_THREAD // 16
                print(json.dumps(case | {"pass": kind} | found))


if __name__ == "__main__":
    main()

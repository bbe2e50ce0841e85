"""Compiles the Triton kernels without a GPU and prints what it finds in them, as JSON lines.

python tests/compile_for_gpu.py 80 90 gfx942
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from rules import EveryState
from support import EVERY_CLASS, pipeline_of
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import torchgd
from torchgd.backends.cuda import kernel as kernels
from torchgd.backends.cuda import launch
from torchgd.compiler.code import select
from torchgd.language.domains import ELEMENT

TYPES = {torch.int64: "*i64", torch.int32: "*i32", torch.float64: "*fp64", 0: "i32"}
GUARDED = {"max_grad_norm": 1.0, "skip_nonfinite": True}
CASES = [
    *((name, torch.float32, options) for name, options in EVERY_CLASS),
    ("AdamW", torch.float64, GUARDED),
    ("AdamW", torch.bfloat16, GUARDED),
    ("AdamW", torch.bfloat16, {"master_weights": True}),
    ("AdamW", torch.float16, {}),
    ("AdamW", torch.float16, {"master_weights": True}),
    ("AdamW", torch.bfloat16, GUARDED | {"state_dtype": torch.int8}),
    ("AdamW", torch.float32, {"state_dtype": torch.int8}),
    ("EveryState", torch.float32, {}),
]


def inspect(kernel, constants, arch):
    signature = {
        name: TYPES.get(launch.ARGUMENTS.get(name), "constexpr") for name in kernel.arg_names
    }
    target = GPUTarget("cuda", int(arch), 32) if arch.isdigit() else GPUTarget("hip", arch, 64)
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, target=target, options=launch.options(target))
    if target.backend == "hip":
        return {"bytes": len(compiled.asm["hsaco"])}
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
        "code_loads": len(re.findall(r"ld\.global\.v2\.b32", ptx)),
        "code_stores": len(re.findall(r"st\.global\.v2\.b32", ptx)),
        "approximate": sorted(set(re.findall(r"(?:sqrt|div)\.(?:approx|full|rn\.ftz)", ptx))),
        "doubles": bool(re.search(r"\b(add|sub|mul|fma|div|sqrt)[a-z.]*\.f64", ptx)),
    }


def describe(sweep, pipeline, is_built_in, arch):
    for kernel, constants in launch.kernels_for(sweep, pipeline.width).items():
        found = inspect(kernel, constants, arch)
        if kernel is kernels.prepare:
            yield {"pass": "prepare"} | found
        elif is_built_in and sweep.axes == ELEMENT and not sweep.along:
            for op in ("load", "store"):  # 16-byte accesses that a thread's elements need
                sizes = [i.dtype.itemsize for i in select(sweep.kernel_code.sweep, op)]
                size = sum(size for size in sizes if size > 1)  # its 8-bit codes take 8 bytes
                found[f"code_{op}s_needed"] = sizes.count(1)
                found[f"{op}s_needed"] = size * constants["BLOCK"] // launch.THREADS // 16
            yield {"pass": "update" if sweep in pipeline.writes else "norm"} | found
        else:
            yield {"pass": "other"} | found


def main():
    for arch in sys.argv[1:]:
        for name, dtype, options in CASES:
            cls = getattr(torchgd, name, EveryState)
            pipeline = pipeline_of(cls([torch.ones(64, 64, dtype=dtype)], **options))
            case = {"rule": name, "dtype": str(dtype), "options": [*options], "arch": arch}
            for sweep in (s for main in pipeline.sweeps for s in (main, *main.folds)):
                for found in describe(sweep, pipeline, cls is not EveryState, arch):
                    print(json.dumps(case | found))


if __name__ == "__main__":
    main()

"""Runs every GPU kernel under compute-sanitizer's memcheck, racecheck and initcheck.

    python tests/sanitize_gpu.py [FAMILY ...]

It needs a GPU, PyTorch, and the CUDA toolkit on PATH. It fails on any report, and, given no
family, if the extension has a kernel that the calls never launch.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from lightkiln import _native
from lightkiln.bench.placement import uploader
from operations import OPERATIONS

TOOLS = ("memcheck", "racecheck", "initcheck")
# Prefixes of operations, the slowest first. PyTorch's other modules add no kernels.
FAMILIES = ("torch.spheres", "torch.pulsar", "torch.NeuralTexture", "voxels", "spheres")
FAMILIES += ("pixels", "textures", "upscaler")
NEVER_LAUNCHED = "probe_kernel"  # only its attributes are read
# Each tensor is then an allocation of its own, whose ends the tools know.
ENVIRONMENT = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}


def call_everything(family):
    for name, operation in OPERATIONS.items():
        if name.startswith(family):
            for seed in range(operation.draws_for_every_kernel):
                operation.draw(seed, "cuda").run(uploader("cuda"))
    if torch := sys.modules.get("torch"):
        # Autograd's thread must be done freeing tensors, which is slow here, before Python exits.
        torch.ones((), device="cuda", requires_grad=True).exp().backward()


def print_launches(family):
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        call_everything(family)
    print(*{event.name() for event in trace.profiler.kineto_results.events()}, sep="\n")


def output_of(*command, **keywords):
    return subprocess.check_output(command, text=True, env=ENVIRONMENT, **keywords)


def compiled_kernels():
    symbols = re.findall(r"Function (\S+):", output_of("cuobjdump", "-res-usage", _native.__file__))
    names = output_of("c++filt", input="\n".join(symbols)).splitlines()
    return {name for name in names if NEVER_LAUNCHED not in name}


def is_clean(tool, family):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=5"]
    command += ["--show-backtrace=no", sys.executable, __file__, "--call", family]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    report = result.stdout + result.stderr if result.returncode else "clean"
    print(f"{tool}, {family}: {report}", flush=True)
    return result.returncode == 0


def main(families):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        launches = [
            pool.submit(output_of, sys.executable, __file__, "--launches", family)
            for family in ([] if families else FAMILIES)
        ]
        jobs = product(families or FAMILIES, TOOLS)
        verdicts = [pool.submit(is_clean, tool, family) for family, tool in jobs]
        missed = set()
        if launches:
            compiled = compiled_kernels()
            missed = compiled.difference(*(each.result().splitlines() for each in launches))
            print(f"launched {len(compiled - missed)} of {len(compiled)} kernels", flush=True)
            for name in sorted(missed):
                print("never launched:", name, flush=True)
    return int(bool(missed) or not all(each.result() for each in verdicts))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--call", family]:
            call_everything(family)
        case ["--launches", family]:
            print_launches(family)
        case families if set(families) <= set(FAMILIES):
            sys.exit(main(families))
        case _:
            sys.exit(f"the families are {', '.join(FAMILIES)}")

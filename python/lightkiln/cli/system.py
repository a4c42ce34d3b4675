"""`lightkiln info`"""

from dataclasses import asdict

import lightkiln
from lightkiln.cli.common import AsJson, Device, print_json, resolve


def info(device: Device = None, as_json: AsJson = False) -> None:
    """Say what this build can run on, and why a GPU cannot be used."""
    found, chosen = lightkiln.backends(), resolve(device)
    if as_json:
        print_json({"version": lightkiln.__version__, "device": chosen, **asdict(found)})
        return
    lines = [
        ("lightkiln", lightkiln.__version__),
        ("cpu", f"{found.cpu_level}, {found.cpu_threads} threads"),
        ("cuda", f"{found.cuda}; {found.cuda_detail}".removesuffix("; ")),
    ]
    if found.cuda_runtime:
        lines.append(("built with", f"CUDA {found.cuda_runtime} for {', '.join(found.cuda_archs)}"))
    if found.cuda_driver:
        lines.append(("driver", f"supports CUDA {found.cuda_driver}"))
    for gpu in found.gpus:
        facts = f"sm_{gpu.capability[0]}{gpu.capability[1]}, {gpu.memory_bytes / 2**30:.0f} GiB"
        lines.append((gpu.device, f"{gpu.name}, {facts}: {gpu.status}"))
    for label, text in [*lines, ("device", chosen)]:
        print(f"{label:12}{text}")

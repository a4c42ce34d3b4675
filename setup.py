"""Builds the one extension, object by object. docs/building.md lists the settings."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Never -ffast-math: it flushes the whole process's subnormals.
C_FLAGS = [
    *("-std=gnu11", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"),
    *("-Wno-missing-field-initializers", "-fno-math-errno", "-fno-trapping-math"),
    "-ffp-contract=off",
]
CUDA_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall"]
NO_SPILLS = ["-Xptxas=--warn-on-spills,--warning-as-error"]
SPILL_WAIVER = "Spills are allowed"  # a .cu file says this, and why, in its opening comment
NO_CONTRACTION = "Contraction is off"  # likewise, where two kernels must round alike
CPU_LEVELS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    CPU_LEVELS["v3"] = ["-march=x86-64-v3"]
    CPU_LEVELS["v4"] = ["-march=x86-64-v4", "-mprefer-vector-width=512"]
DEFAULT_ARCHS = ["80+PTX", "89", "90a", "120"]  # sm_80's code runs on sm_86, and its PTX on any


def find_nvcc() -> Path | None:
    choice = os.environ.get("LIGHTKILN_CUDA", "auto")
    if choice not in ("auto", "1", "0"):
        sys.exit(f"LIGHTKILN_CUDA must be auto, 1 or 0, got {choice!r}")
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    found = None if choice == "0" else shutil.which("nvcc") or shutil.which(home / "bin" / "nvcc")
    if choice == "1" and not found:
        sys.exit("LIGHTKILN_CUDA=1, but nvcc is neither on PATH nor under CUDA_HOME")
    return Path(found).resolve() if found else None


def cuda_archs(nvcc: Path) -> list[str]:
    asked = os.environ.get("LIGHTKILN_CUDA_ARCHS", "")
    if not asked:
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        return [arch for arch in DEFAULT_ARCHS if f"sm_{arch.rstrip('a+PTX')}" in known]
    archs = re.findall(r"[^\s;,]+", asked.replace("sm_", "").replace(".", ""))
    if not all(re.fullmatch(r"([89]\d|1\d\d)a?(\+PTX)?", arch) for arch in archs):
        sys.exit(f"LIGHTKILN_CUDA_ARCHS must be like '80+PTX;90a', from 80 up, got {asked!r}")
    return archs


def gencode_flag(arch: str) -> str:
    name = arch.removesuffix("+PTX")
    code = f"sm_{name}" if name == arch else f"[sm_{name},compute_{name}]"
    return f"-gencode=arch=compute_{name},code={code}"


def dlpack_include() -> Path:
    # Importing tvm_ffi would import PyTorch, so it is only located.
    package = find_spec("tvm_ffi")
    folders = (package.submodule_search_locations or []) if package else []
    for root in (*folders, sys.prefix):
        if Path(root, "include/dlpack/dlpack.h").exists():
            return Path(root, "include")
    sys.exit("dlpack.h 1.3 is missing: install apache-tvm-ffi, or conda-forge's dlpack")


@dataclass(frozen=True)
class Unit:
    """One object file, and the command that makes it."""

    source: Path
    output: Path
    command: list[str]

    def build(self) -> None:
        """Compiles, unless the command and every file it read last time are unchanged."""
        record, dependencies = self.output.with_suffix(".command"), self.output.with_suffix(".d")
        if record.exists() and self.output.exists() and record.read_text() == repr(self.command):
            listed = shlex.split(dependencies.read_text().replace("\\\n", " ").split(":", 1)[1])
            built = self.output.stat().st_mtime
            if all(path.exists() and path.stat().st_mtime < built for path in map(Path, listed)):
                return
        self.output.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        print("compiling", self.output.name, "from", self.source)
        files = ["-MMD", "-MF", str(dependencies), "-c", str(self.source), "-o", str(self.output)]
        if subprocess.run([*self.command, *files]).returncode != 0:
            sys.exit(f"lightkiln: {self.source} did not compile")
        record.write_text(repr(self.command))


def list_units(folder: Path, compiler: list[str], nvcc: Path | None) -> list[Unit]:
    def unit(source: Path, command: list[str], tag: str = "") -> Unit:
        return Unit(source, folder / source.parent / f"{source.name}{tag}.o", command)

    archs = cuda_archs(nvcc) if nvcc else []
    shared = ["-Ikernels", f"-DLK_WITH_CUDA={int(nvcc is not None)}"]
    c_command = [*compiler, *C_FLAGS, *shared, *shlex.split(os.environ.get("CFLAGS", ""))]
    units = []
    for source in sorted(Path("kernels").rglob("*.cu")) if nvcc else []:
        text = source.read_text()
        flags = [*CUDA_FLAGS, *shared, *map(gencode_flag, archs)]
        flags += [] if SPILL_WAIVER in text else NO_SPILLS
        flags += ["--fmad=false"] if NO_CONTRACTION in text else []
        units.append(unit(source, [str(nvcc), *flags]))
    for source in sorted(Path("kernels").rglob("*.c")):
        if source.stem.endswith("_cpu"):
            for level, flags in CPU_LEVELS.items():
                units.append(unit(source, [*c_command, *flags, f"-DLK_LEVEL={level}"], f".{level}"))
        elif not (nvcc and source.stem == "gpu_absent"):
            units.append(unit(source, c_command))
    includes = (sysconfig.get_path("include"), np.get_include(), dlpack_include())
    binding = [*c_command, "-DPy_LIMITED_API=0x030B0000", f'-DLK_CUDA_ARCHS="{" ".join(archs)}"']
    binding += [f"-isystem{include}" for include in includes]
    return units + [unit(source, binding) for source in sorted(Path("csrc").glob("*.c"))]


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        if not nvcc:
            print("lightkiln: building for the CPU alone, without CUDA", file=sys.stderr)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        # Not self.build_temp, which pip's editable builds throw away.
        units = list_units(Path("build", "cuda" if nvcc else "cpu"), compiler, nvcc)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(Unit.build, units))

        libraries = ["-pthread", "-lm", *shlex.split(os.environ.get("LDFLAGS", ""))]
        if nvcc:
            libraries += [f"-L{nvcc.parents[1] / folder}" for folder in ("lib64", "lib")]
            libraries += ["-lcudart_static", "-lstdc++", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]
        module = Path(self.get_ext_fullpath(ext.name))
        module.parent.mkdir(parents=True, exist_ok=True)
        objects = [str(unit.output) for unit in units]
        subprocess.run([*compiler, "-shared", *objects, *libraries, "-o", module], check=True)


setup(
    ext_modules=[Extension("lightkiln._native", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

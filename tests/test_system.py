"""Importing, the CPU's threads and instruction sets, and the diagnosis of GPUs."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import _native, devices
from lightkiln.bench.texture_cases import Case


def test_importing_loads_no_framework_or_driver_and_keeps_subnormals(python):
    result = python(
        "-c",
        "import sys, lightkiln\n"
        "print({'torch', 'jax', 'cupy', 'OpenImageIO'} & set(sys.modules))\n"
        "print('libcuda.so' in open('/proc/self/maps').read(), sys.float_info.min / 2 > 0)",
    )
    assert result.stdout.split() == ["set()", "False", "True"], result.stderr


def test_the_environment_sets_level_and_threads(python):
    result = python(
        "-m", "lightkiln", "info", "--json", LIGHTKILN_CPU="baseline", LIGHTKILN_NUM_THREADS="3"
    )
    report = json.loads(result.stdout)
    assert (report["cpu_level"], report["cpu_threads"]) == ("baseline", 3)


@pytest.mark.parametrize(
    ("name", "value"), [("LIGHTKILN_CPU", "avx9"), ("LIGHTKILN_NUM_THREADS", "0")]
)
def test_a_bad_setting_is_named(python, name, value):
    result = python("-m", "lightkiln", "info", **{name: value})
    assert result.returncode != 0
    assert f"{name} must be" in result.stderr.splitlines()[-1]


def test_threads_share_the_pool():
    texture = lk.textures.Texture(Case((200, 120), 3).model(), "cpu")
    expected = texture.decode().numpy()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: texture.decode().numpy(), range(60)))
    assert all(np.array_equal(result, expected) for result in results)


FORKING = """
import os, signal, threading
from lightkiln.bench.texture_cases import Case
from lightkiln.textures import Texture

texture = Texture(Case((256, 256), 3).model(), "cpu")
expected = texture.decode().numpy()
done = threading.Event()

def keep_the_pool_busy():
    while not done.is_set():
        texture.decode()

threading.Thread(target=keep_the_pool_busy).start()
for _ in range(10):
    if os.fork() == 0:
        signal.alarm(20)
        right = (texture.decode().numpy() == expected).all()
        os._exit(len(os.listdir("/proc/self/task")) if right else 0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
done.set()
"""


def test_a_child_forked_in_mid_loop_starts_its_own_workers(python):
    result = python("-c", FORKING, LIGHTKILN_NUM_THREADS="3")
    assert result.stdout.split() == ["3"] * 10, result.stderr


@pytest.mark.parametrize(
    ("state", "probe", "status", "advice"),
    [
        ((0, 0, 0, -1, ""), 0, "built without CUDA", "nvcc"),
        ((13000, 0, 0, 35, ""), 0, "no driver", "libcuda"),
        (
            (13000, 12040, 0, 35, ""),
            0,
            "old driver",
            "supports CUDA 12.4 and this build needs 13.0",
        ),
        ((13000, 13000, 0, 100, ""), 0, "no GPU", "CUDA_VISIBLE_DEVICES"),
        ((13000, 13000, 0, 999, "unknown error"), 0, "failed", "unknown error"),
        ((13000, 13000, 1, 0, ""), 209, "no code for this card", "LIGHTKILN_CUDA_ARCHS=86"),
    ],
)
def test_each_reason_for_no_gpu_is_told_apart(monkeypatch, state, probe, status, advice):
    monkeypatch.setattr(_native, "cuda_state", lambda: state)
    monkeypatch.setattr(_native, "current_gpu", lambda: 0)
    monkeypatch.setattr(devices, "_describe_gpu", lambda _: ("Card", (8, 6), 2**33, probe, ""))
    found = lk.backends()
    assert found.cuda == status
    assert advice in found.cuda_detail
    assert devices.device_number(None) == devices.CPU
    with pytest.raises(RuntimeError, match=f"cannot be used: {status}"):
        devices.device_number("cuda")


@pytest.mark.skipif(
    not _native.CUDA_ARCHS or not shutil.which("cc"), reason="needs a CUDA build and cc"
)
def test_the_runtime_reports_an_old_driver(python, tmp_path):
    source = "int cuDriverGetVersion(int *version) { *version = 10020; return 0; }"
    library = tmp_path / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True
    )
    result = python("-m", "lightkiln", "info", LD_LIBRARY_PATH=str(tmp_path))
    assert "old driver; it supports CUDA 10.2" in result.stdout, result.stderr


def test_a_gpu_tensor_says_why_it_cannot_be_used():
    class OnGpu:
        shape, dtype = (4, 4, 3), np.dtype(np.uint8)

        def __dlpack_device__(self):
            return 2, 1000

    with pytest.raises(RuntimeError, match="lightkiln info"):
        lk.textures.compress(OnGpu())


def test_require_cuda_turns_skips_into_failures(python):
    tests = Path(__file__).with_name("test_texture.py")
    lenient, strict = (
        python(
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            tests,
            "-k",
            "pickling",
            *flags,
            CUDA_VISIBLE_DEVICES="",
        )
        for flags in ([], ["--require-cuda"])
    )
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert "1 passed, 1 skipped" in lenient.stdout
    assert "--require-cuda forbids this skip" in strict.stdout

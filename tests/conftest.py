import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import lightkiln as lk
from lightkiln import _native
from lightkiln.bench.placement import uploader
from lightkiln.devices import CPU_LEVELS
from operations import OPERATIONS

backends = cache(lk.backends)


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help="fail wherever a CUDA test would be skipped"
    )
    parser.addoption("--draws", type=int, default=4, help="random calls for each property")
    parser.addoption("--large", action="store_true", help="also run the tests marked large")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "large: needs a GPU to itself, or up to 64 GB of memory")


def pytest_collection_modifyitems(config, items):
    if not config.option.large:
        items[:] = [item for item in items if not item.get_closest_marker("large")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and backends().cuda != "ready":
        pytest.skip(f"CUDA: {backends().cuda}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("cuda") and item.config.option.require_cuda:
        report.outcome = "failed"
        report.longrepr = f"--require-cuda forbids this skip. {report.longrepr[-1]}"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=range(len(CPU_LEVELS)), ids=CPU_LEVELS)
def every_instruction_set(request):
    current, best, threads = _native.cpu_state()
    if request.param > best:
        pytest.skip(f"this CPU lacks {CPU_LEVELS[request.param]}")
    _native.configure_cpu(request.param, threads)
    yield
    _native.configure_cpu(current, threads)


@pytest.fixture
def ctrl_c():
    """A function that presses it. Background jobs start with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def put(device):
    return uploader(device)


@pytest.fixture(params=OPERATIONS.values(), ids=OPERATIONS)
def operation(request):
    if request.param.needs_torch:
        request.getfixturevalue("torch")
    return request.param


@pytest.fixture
def seeds(operation, request):
    return range(max(1, request.config.option.draws // (4 if operation.slow else 1)))


# Frameworks are fixtures, not imports, so that --require-cuda sees each test that lacks one.
@pytest.fixture
def torch(request):
    module = pytest.importorskip("torch")
    if request.node.get_closest_marker("cuda") and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(request):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    if request.node.get_closest_marker("cuda") and module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return module


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real materials, which the project does not ship."""
    folder = Path(os.environ.get("LIGHTKILN_DATA", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip(f"no data at {folder}; set LIGHTKILN_DATA")
    return folder


@pytest.fixture
def python():
    """Runs a new interpreter with the given arguments and extra environment variables."""

    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run

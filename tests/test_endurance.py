"""Many calls, calls at once, calls after a fork, and calls after memory has run out."""

import ctypes
import gc
import multiprocessing
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import _native
from lightkiln.bench.placement import uploader
from lightkiln.tensors import BYTE, empty
from operations import OPERATIONS, assert_same, flattened

CALLS, PARTS = 100_000, 5
# Those that are quick, and need no framework.
KERNEL_CALLS = [each for each in OPERATIONS.values() if not (each.slow or each.needs_torch)]


class HeapFigures(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def heap_bytes():
    """In use from glibc's malloc: mallinfo2's mapped and ordinary blocks."""
    figures = ctypes.CDLL(None).mallinfo2
    figures.restype = HeapFigures
    return sum(np.take(figures().fields, [4, 7]).tolist())


def growth(repeat, watched, device):
    """Of the heap in bytes, of Python's objects, and of the references to each of `watched`."""

    def usage():
        gc.collect()
        if device == "cuda":
            empty((1,), BYTE, 0).numpy()  # waits for the queue
        return np.array([heap_bytes(), sys.getallocatedblocks(), *map(sys.getrefcount, watched)])

    usage()
    before = usage()
    repeat()
    return usage() - before


def test_a_leak_would_be_seen():
    kept, watched = [], object()
    heap, objects, references = growth(
        lambda: kept.extend((np.ones(4), watched) for _ in range(1000)), [watched], "cpu"
    )
    assert heap > 16_000
    assert objects > 1000
    assert references == 1000


@pytest.fixture(params=["own", "torch"])
def framework(request, device, put):
    """Puts arrays in `lightkiln.Array`s, or in PyTorch's tensors."""
    if request.param == "own":
        return put
    torch = request.getfixturevalue("torch")
    return lambda array: torch.tensor(array, device=device)


def test_many_calls_leak_nothing(device, framework):
    """Every tenth is refused. A leak of one object or block in each call of any one operation
    would pass a bound."""
    calls = [each.draw(0, device, largest=3) for each in KERNEL_CALLS]
    calls = [(call, call.placed(framework)) for call in calls]
    wrong = framework(np.zeros((1,) * 5, np.int64))
    rounds = -(-CALLS // (PARTS * len(calls)))

    def repeat(rounds):
        for at in range(rounds):
            for call, keywords in calls:
                with suppress(ValueError):
                    spoiled = {call.arrays[-1]: wrong} if call.arrays and at % 10 == 9 else {}
                    call.function(**keywords | spoiled)

    watched = [wrong, lk.Array, *(given[name] for call, given in calls for name in call.arrays)]
    repeat(100)
    parts = np.array([growth(lambda: repeat(rounds), watched, device) for _ in range(PARTS)])
    assert not parts[:, 2:].any()
    heap, objects = parts[:, :2].min(axis=0)  # a leak shows in every part, and a cache in some
    assert objects < rounds / 2
    assert heap < 24 * rounds  # no block is smaller than 32 bytes


def test_empty_results_leak_nothing(device, put):
    """On a GPU they hold an event, and no memory."""
    color, calls = put(np.zeros((0, 5, 4), np.float16)), 1000

    def repeat():
        for _ in range(calls):
            lk.pixels.encode(color, "rgba8")

    heap = min(growth(repeat, [], device)[0] for _ in range(3))
    assert heap < 24 * calls


@pytest.mark.filterwarnings("ignore")  # catching them is not safe in threads
def test_threads_on_their_own_streams_agree(operation, device, put, request):
    """Threads share two calls, with the textures and cameras that those hold."""
    calls = [operation.draw(seed, device) for seed in range(2)]
    expected = [call.run(put) for call in calls]
    torch = request.getfixturevalue("torch") if device == "cuda" else None

    def work(at):
        call = calls[at % 2]
        with torch.cuda.stream(torch.cuda.Stream()) if torch else nullcontext():
            place = (lambda array: torch.tensor(array, device=device)) if torch else put
            return flattened(call.function(**call.placed(place)))

    with ThreadPoolExecutor(4) as pool:
        for at, found in enumerate(pool.map(work, range(4 if operation.slow else 12))):
            assert_same(found, expected[at % 2])


def run_on_the_cpu(name):
    return OPERATIONS[name].draw(1, "cpu").run(np.array)


def test_a_forked_child_agrees():
    names = [name for name, each in OPERATIONS.items() if not each.needs_torch]
    expected = [run_on_the_cpu(name) for name in names]
    with warnings.catch_warnings(action="ignore"):  # of forking a process that has threads
        pool = multiprocessing.get_context("fork").Pool(1)
    with pool:
        found = pool.map_async(run_on_the_cpu, names).get(timeout=600)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.cuda
def test_a_forked_child_is_told_that_it_has_no_gpu(python):
    script = """
import os, numpy as np, lightkiln as lk
from lightkiln.tensors import upload
mask = upload(np.ones((2, 2, 2), bool), 0)
if os.fork() == 0:
    try:
        lk.voxels.dilate(mask)
    except RuntimeError as error:
        print(error, flush=True)
    del mask
    os._exit(int(lk.voxels.dilate(np.ones((2, 2, 2), bool)).sum()))
print(os.waitstatus_to_exitcode(os.wait()[1]), lk.voxels.dilate(mask).numpy().sum())
"""
    result = python("-c", script)
    assert "fork" in result.stdout, result.stderr
    assert result.stdout.endswith("8 8\n")


@pytest.mark.cuda
@pytest.mark.large
def test_calls_leak_no_device_memory():
    """Each `cudaMalloc` takes 512 bytes or more, from pages of 2 MiB."""
    put = uploader("cuda")
    calls = [each.draw(0, "cuda", largest=3) for each in KERNEL_CALLS]

    def in_use_after(rounds):
        for _ in range(rounds):
            for call in calls:
                call.function(**call.placed(put))
        gc.collect()
        return _native.gpu_memory_in_use(0)

    assert in_use_after(3) >= in_use_after(300)


@pytest.mark.cuda
@pytest.mark.large
def test_every_call_works_again_after_device_memory_ran_out():
    put = uploader("cuda")
    calls = [each.draw(1, "cuda") for each in OPERATIONS.values() if not each.needs_torch]
    expected, hoard = [call.run(put) for call in calls], []
    for bits in range(36, 8, -1):
        with suppress(MemoryError):
            while True:
                hoard.append(empty((2**bits,), BYTE, 0))
    refused = 0
    for call in calls:
        try:
            call.run(put)
        except MemoryError:
            refused += 1
    hoard.clear()
    assert refused > len(calls) / 2  # the others need no new memory, or find a gap
    for call, results in zip(calls, expected, strict=True):
        assert_same(call.run(put), results)

"""Ordering against busy streams, and graph capture.

Each test stalls a stream and queues a write behind the stall, so a kernel that did not wait for
that stream would see the old values.
"""

import threading

import numpy as np
import pytest

from lightkiln.bench.texture_cases import Case
from lightkiln.textures import Texture, compress

pytestmark = pytest.mark.cuda

CASE = Case((200, 120), 3)
STALL_CYCLES = 200_000_000  # about 0.1 s


@pytest.fixture(scope="module")
def texture():
    return Texture(CASE.model(), "cuda")


@pytest.fixture(scope="module")
def expected(texture):
    """Decoding once also loads both kernels, which would otherwise wait for the whole GPU."""
    texture.decode()
    return texture.compare(CASE.source())


@pytest.fixture
def buffers(torch):
    """(the real source, a blank one, an output)"""
    real = torch.tensor(CASE.source(), device="cuda")
    blank, out = torch.zeros_like(real).copy_(real).zero_(), torch.zeros_like(real)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return real, blank, out


def assert_same(image, mse, expected):
    np.testing.assert_array_equal(image, expected.image)
    np.testing.assert_allclose(mse, expected.mse, rtol=1e-9)


def test_torchs_busy_stream_is_used_without_waiting(texture, expected, buffers, torch):
    real, source, _ = buffers
    with torch.cuda.stream(torch.cuda.Stream()):
        texture.compare(source)  # fills this stream's memory pool
        torch.cuda._sleep(STALL_CYCLES)
        source.copy_(real)
        result = texture.compare(source)
        assert not torch.cuda.current_stream().query()
        assert_same(result.image.cpu(), result.mse.cpu(), expected)


@pytest.mark.parametrize("busy", ["owner", "explicit"])
def test_an_explicit_stream_is_joined_both_ways(texture, expected, buffers, torch, busy):
    real, source, _ = buffers
    streams = {"owner": torch.cuda.Stream(), "explicit": torch.cuda.Stream()}
    with torch.cuda.stream(streams[busy]):
        torch.cuda._sleep(STALL_CYCLES)
    with torch.cuda.stream(streams["owner"]):
        source.copy_(real)
        result = texture.compare(source, stream=streams["explicit"].cuda_stream)
        source.zero_()
        assert_same(result.image.cpu(), result.mse.cpu(), expected)


class Handle:
    def __init__(self, stream):
        self.stream = stream

    def __cuda_stream__(self):
        return 0, self.stream.cuda_stream


def test_an_array_orders_its_consumers(texture, expected, buffers, torch):
    array = texture.decode()
    writer, reader = torch.cuda.Stream(), torch.cuda.Stream()
    for consume in (
        lambda: torch.from_dlpack(array).cpu(),
        lambda: texture.compare(array, out=buffers[2]).mse.cpu(),
    ):
        with torch.cuda.stream(writer):
            torch.from_dlpack(array).zero_()
            torch.cuda.synchronize()
            torch.cuda._sleep(STALL_CYCLES)
        texture.decode(out=array, stream=Handle(writer))
        with torch.cuda.stream(reader):
            seen = consume().numpy()
        np.testing.assert_array_equal(seen, expected.image if seen.ndim == 3 else 0)


def test_cupys_busy_stream_is_used_without_waiting(texture, expected, cupy):
    stall = cupy.RawKernel(
        'extern "C" __global__ void stall(long long cycles) {'
        "  for (long long end = clock64() + cycles; clock64() < end;) {} }",
        "stall",
    )
    with cupy.cuda.Stream(non_blocking=True) as stream:
        real = cupy.asarray(CASE.source())
        source = cupy.zeros_like(real)
        texture.compare(source)
        stall((1,), (1,), (np.int64(STALL_CYCLES),))
        source.data.copy_from_device_async(real.data, real.nbytes, stream)
        result = texture.compare(source)
        assert not stream.done
        assert_same(result.image.get(), result.mse.get(), expected)


def test_jaxs_pending_work_is_waited_for(texture, expected, jax, torch):
    @jax.jit
    def slow_copy(texels, matrix):
        matrix = jax.lax.fori_loop(0, 100, lambda _, m: m @ m, matrix)
        return texels * matrix[0, 0].astype(np.uint8)

    source = slow_copy(CASE.source(), jax.numpy.eye(4096))
    result = texture.compare(source, stream=torch.cuda.Stream().cuda_stream)
    assert_same(jax.numpy.from_dlpack(result.image), result.mse.numpy(), expected)


def test_training_waits_for_its_source(buffers, torch):
    real, source, _ = buffers
    wanted = compress(real, steps=40).decode().numpy()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES)
        source.copy_(real)
        np.testing.assert_array_equal(compress(source, steps=40).decode().numpy(), wanted)


def test_a_torch_graph_replays_with_new_values(texture, expected, buffers, torch):
    real, source, out = buffers
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        texture.decode(out=out)
        result = texture.compare(source)
    assert not out.any()
    source.copy_(real)
    for _ in range(2):
        graph.replay()
    assert_same(out.cpu(), result.mse.cpu(), expected)


def test_a_cupy_graph_replays(texture, expected, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = cupy.zeros(texture.shape, np.uint8)
        stream.begin_capture()
        texture.decode(out=out)
        graph = stream.end_capture()
        assert not out.get().any()
        graph.launch(stream)
        np.testing.assert_array_equal(out.get(), expected.image)


def test_a_graph_reads_and_writes_arrays(texture, expected, buffers, torch):
    source, image, graph = texture.decode(), texture.decode(), torch.cuda.CUDAGraph()
    torch.from_dlpack(image).zero_()
    with torch.cuda.graph(graph):
        texture.decode(out=image, stream=torch.cuda.current_stream().cuda_stream)
        result = texture.compare(source, out=buffers[2])
    graph.replay()
    np.testing.assert_array_equal(image.numpy(), expected.image)
    assert result.psnr() == np.inf


def test_what_cannot_be_captured_raises_and_spares_the_graph(
    texture, expected, buffers, torch, jax
):
    real, _, out = buffers
    foreign, garbage = jax.numpy.asarray(CASE.source()), texture.decode()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in (
            texture.decode,
            lambda: compress(real),
            lambda: compress(CASE.source()),
            lambda: texture.compare(CASE.source(), out=out),
            lambda: texture.compare(foreign, out=out),
        ):
            with pytest.raises(ValueError, match="CUDA graph"):
                call()
        del garbage
        texture.decode(out=out)
    graph.replay()
    np.testing.assert_array_equal(out.cpu(), expected.image)


def test_threads_on_their_own_streams_do_not_mix(texture, expected, torch):
    results = []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            source = torch.tensor(CASE.source(), device="cuda")
            results.extend(
                (r.image.cpu(), r.mse.cpu()) for r in [texture.compare(source) for _ in range(20)]
            )

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 80
    for image, mse in results:
        assert_same(image, mse, expected)


@pytest.mark.parametrize("stream", [-1, 17, "default", 2**70])
def test_a_bad_stream_is_named(texture, stream):
    with pytest.raises(ValueError, match="decode: stream must be a CUDA stream's handle"):
        texture.decode(stream=stream)

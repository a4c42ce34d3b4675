"""The upscaler in CUDA graphs and on busy streams. See test_streams.py for how stalls tell."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from clips import PLANES, SIZES, patches, placed, run
from lightkiln import pixels
from lightkiln.tensors import to_numpy
from lightkiln.upscaler import Upscaler

pytestmark = pytest.mark.cuda

STALL_CYCLES = 200_000_000  # about 0.1 s
FORMATS = {"color": "r11g11b10f", "depth": "r32f", "motion": "rg16f", "output": "rgb9e5"}


@pytest.fixture
def to_gpu(torch):
    return lambda values: torch.tensor(values, device="cuda")


def make(**options):
    return Upscaler(*SIZES, device="cuda", **options)


@pytest.mark.parametrize("automatic", [False, True], ids=["given", "auto"])
@pytest.mark.parametrize("packed", [False, True], ids=["planes", "packed"])
def test_one_graph_serves_every_frame(torch, to_gpu, packed, automatic):
    frames, formats = 2 * patches(4), FORMATS if packed else {}
    if packed:
        frames = [
            f | {name: pixels.encode(f[name], FORMATS[name]) for name in PLANES} for f in frames
        ]
    if automatic:
        frames = [frame | {"exposure": "auto"} for frame in frames]
    options = {f"{name}_format": format for name, format in formats.items()}
    expected = run(make(**options), frames, to_gpu)

    names = [*PLANES, "jitter", "reset", *([] if automatic else ["exposure"])]
    tensors = {name: to_gpu(frames[0][name]) for name in names}
    upscale, graph = make(**options), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        image = upscale(**frames[0] | tensors)
    for frame, wanted in zip(frames, expected, strict=True):
        for name, tensor in tensors.items():
            tensor.copy_(to_gpu(frame[name]))
        graph.replay()
        assert_array_equal(to_numpy(image), wanted)


def test_a_graph_outlives_a_change_of_size(torch, to_gpu):
    frame = placed(patches()[0], to_gpu)
    expected = run(make(), 2 * patches()[:1], to_gpu)
    upscale, graph = make(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        image = upscale(**frame)
    graph.replay()
    run(upscale, [patches(size=(30, 20))[0] | {"reset": True}], to_gpu)
    graph.replay()
    assert_array_equal(to_numpy(image), expected[1])


def test_bad_scalars_on_the_gpu_count_as_the_manual_says(to_gpu):
    bad = [((np.nan, 5), -1), ((-3, np.inf), np.nan), ((0, 0), np.inf)]
    meant = [(0, 1), (-1, 0), (0, 0)]
    given = [
        frame | {"jitter": to_gpu(np.float32(jitter)), "exposure": to_gpu(np.float32([exposure]))}
        for frame, (jitter, exposure) in zip(patches(), bad, strict=False)
    ]
    plain = [f | {"jitter": jitter, "exposure": 1} for f, jitter in zip(given, meant, strict=True)]
    assert_array_equal(run(make(), given, to_gpu), run(make(), plain, to_gpu))


def test_torchs_busy_stream_is_used_without_waiting(torch, to_gpu):
    frame, upscale = placed(patches()[0], to_gpu) | {"reset": True}, make()
    real = frame["color"].clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = to_numpy(upscale(**frame))  # also loads the kernels, and fills the memory pool
        frame["color"].zero_()
        torch.cuda._sleep(STALL_CYCLES)
        frame["color"].copy_(real)
        found = upscale(**frame)
        assert not torch.cuda.current_stream().query()
        assert_array_equal(to_numpy(found), expected)


@pytest.mark.parametrize("explicit", [False, True], ids=["current", "explicit"])
def test_a_frame_waits_for_the_last_one_on_another_stream(torch, to_gpu, explicit):
    expected = run(make(), patches()[:3], to_gpu)
    upscale, frames = make(), [placed(frame, to_gpu) for frame in patches()[:3]]
    images, streams = to_gpu(np.zeros_like(expected)), [torch.cuda.Stream() for _ in frames]
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(STALL_CYCLES)
    for frame, out, stream in zip(frames, images, streams, strict=True):
        if explicit:
            upscale(**frame, out=out, stream=stream.cuda_stream)
        else:
            with torch.cuda.stream(stream):
                upscale(**frame, out=out)
    torch.cuda.synchronize()
    assert_array_equal(to_numpy(images), expected)


def test_an_upscaler_on_the_cpu_refuses_frames_on_the_gpu(to_gpu):
    with pytest.raises(ValueError, match="color"):
        Upscaler(*SIZES, device="cpu")(**placed(patches()[0], to_gpu))

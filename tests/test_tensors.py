"""Taking tensors from each framework, and `lightkiln.Array`. Streams have their own file."""

import gc
import sys
import weakref

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import _native
from lightkiln.bench.texture_cases import Case
from lightkiln.textures import Texture, compress

CASE = Case((40, 10), 3)
SHAPE = (10, 40, 3)


@pytest.fixture
def texture(device):
    return Texture(CASE.model(), device)


@pytest.fixture
def on_cpu():
    return Texture(CASE.model(), "cpu")


class Foreign:
    """A framework that offers nothing but capsules."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.requests = array, array.shape, array.dtype, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **request):
        self.requests.append(request)
        return self.array.__dlpack__(**request)


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def test_rows_may_lie_at_any_pitch_and_nothing_else_is_touched(on_cpu):
    canvas = np.full((24, 47, 3), 0xA5, np.uint8)
    window = canvas[21:1:-2, 3:43]
    assert on_cpu.decode(out=window) is window
    np.testing.assert_array_equal(window, on_cpu.decode().numpy())
    window[:] = 0xA5
    assert (canvas == 0xA5).all()


def test_a_source_may_have_any_strides(on_cpu):
    source = CASE.source()
    for view in (
        np.asfortranarray(source),
        source[::-1, ::-1, ::-1],
        np.broadcast_to(source[:1, :, :1], SHAPE),
    ):
        np.testing.assert_array_equal(on_cpu.compare(view).mse, on_cpu.compare(view.copy()).mse)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (
            np.empty(SHAPE, np.float64),
            r"must be uint8, uint16, float16 or float32 \[H, W, C\] with H=10, W=40, C=3 "
            r"\(from the texture\), got float64 \[10, 40, 3\]",
        ),
        (np.empty(SHAPE, np.complex64), "must be .* got complex64"),
        (np.empty(SHAPE, object), "must be .* got an unsupported dtype"),
        (np.empty((10, 120), np.uint8), r"must be .* got uint8 \[10, 120\]"),
        (np.empty((), np.uint8), r"must be .* got uint8 \[\]"),
        (np.empty((1,) * 9, np.uint8), "has more than 8 dimensions"),
        (
            np.empty(SHAPE, np.uint8, order="F"),
            r"must have contiguous rows .* got strides \[1, 10, 400\]",
        ),
        (
            np.lib.stride_tricks.as_strided(np.empty(SHAPE, np.uint8), strides=(60, 3, 1)),
            "must have .* do not overlap",
        ),
        (read_only(np.empty(SHAPE, np.uint8)), "must be writable"),
        (Foreign(read_only(np.empty(SHAPE, np.uint8))), "must be writable"),
        (Legacy(np.empty(SHAPE, np.uint8)), "must be writable"),
        (np.empty(SHAPE, ">f4"), "must be in the machine's byte order"),
        (np.empty(4801, np.uint8)[1:].view(np.float32).reshape(SHAPE), "must be aligned"),
        (np.empty(SHAPE, "f4,u1")["f0"], "has strides that are not whole elements"),
        (np.ma.zeros(SHAPE, np.uint8), "is a masked array"),
        (Foreign(np.empty(SHAPE, object)), "cannot be shared through DLPack: "),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_output_is_named(on_cpu, out, message):
    with pytest.raises(ValueError, match=f"^decode: out {message}"):
        on_cpu.decode(out=out)


def test_other_misuse_is_named(on_cpu):
    source = CASE.source()
    with pytest.raises(TypeError, match="out must be an array that supports DLPack"):
        on_cpu.decode(out=source.tolist())
    with pytest.raises(ValueError, match="out must not overlap the memory of source"):
        on_cpu.compare(source[::-1], out=source)
    with pytest.raises(ValueError, match="stream must be None on the CPU"):
        on_cpu.decode(stream=0)
    with pytest.raises(ValueError, match="source has strides that reach outside"):
        on_cpu.compare(np.lib.stride_tricks.as_strided(source, strides=(2**62, 3, 1)))
    np.testing.assert_array_equal(source, CASE.source())


def test_capsules_are_asked_for_without_a_copy(on_cpu):
    out = Foreign(np.empty(SHAPE, np.uint8))
    on_cpu.decode(out=out)
    assert out.requests == [{"stream": None, "max_version": (1, 3), "copy": False}]
    np.testing.assert_array_equal(out.array, on_cpu.decode().numpy())


@pytest.mark.parametrize("wrap", [np.asarray, Foreign, Legacy])
def test_calls_keep_no_reference_even_when_they_fail(on_cpu, wrap):
    good, bad = CASE.source(), CASE.source()[1:].copy()
    counts = sys.getrefcount(good), sys.getrefcount(bad)
    for _ in range(20):
        assert on_cpu.compare(wrap(good)).psnr() > 0
        with pytest.raises(ValueError, match="source must be"):
            on_cpu.compare(wrap(bad))
    gc.collect()
    assert (sys.getrefcount(good), sys.getrefcount(bad)) == counts


def test_array_describes_itself_and_has_no_arithmetic(texture):
    array = texture.decode(dtype="float16")
    assert (
        repr(array)
        == f"lightkiln.Array(shape=(10, 40, 3), dtype=float16, device='{texture.device}')"
    )
    assert array.nbytes == 2400
    np.testing.assert_array_equal(np.asarray(array), array.numpy())
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), array.numpy())
    with pytest.raises(TypeError):
        array + array
    with pytest.raises(TypeError):
        lk.Array()


def test_an_unused_capsule_gives_its_array_back(texture):
    array = texture.decode()
    count = sys.getrefcount(array)
    capsules = [array.__dlpack__(), array.__dlpack__(max_version=(1, 0))]
    assert sys.getrefcount(array) == count + 2
    del capsules
    assert sys.getrefcount(array) == count


def test_running_out_of_memory_raises_and_a_smaller_call_works(texture):
    with pytest.raises(MemoryError):
        _native.empty((2**50,), np.dtype(np.uint8), texture._device, None)
    assert texture.compare(texture.decode()).psnr() == np.inf


def test_torch_tensors_are_used_in_place(texture, device, torch):
    expected = texture.compare(CASE.source())
    planar = torch.tensor(CASE.source(), device=device).permute(2, 0, 1).contiguous()
    result = texture.compare(planar.permute(1, 2, 0))
    assert result.image.device == result.mse.device == planar.device
    np.testing.assert_array_equal(result.image.cpu(), expected.image)
    np.testing.assert_allclose(result.mse.cpu(), expected.mse, rtol=1e-6)
    assert result.psnr() == pytest.approx(expected.psnr())


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("left", [0, 1, 16])
def test_torch_windows_at_any_alignment_keep_their_borders(texture, device, torch, dtype, left):
    canvas = torch.full((14, 64 + left, 3), 77, dtype=getattr(torch, dtype), device=device)
    window = canvas[2:12, left : left + 40]
    texture.decode(dtype=canvas.dtype, out=window)
    np.testing.assert_array_equal(window.cpu(), texture.decode(dtype=dtype).numpy())
    window.fill_(77)
    assert (canvas == 77).all()


def test_torch_shares_an_arrays_memory_and_keeps_it_alive(texture, torch):
    array = texture.decode()
    expected = array.numpy().copy()
    tensor = torch.from_dlpack(array)
    tensor[0] = expected[0] = 9
    np.testing.assert_array_equal(array.numpy(), expected)
    del array
    for _ in range(3):
        texture.decode(dtype="float32")  # would reuse freed memory
    np.testing.assert_array_equal(tensor.cpu(), expected)


def test_torch_tensors_are_released(texture, device, torch):
    out = torch.empty(SHAPE, device=device)
    texture.decode(out=out)
    watcher = weakref.ref(out)
    del out
    assert watcher() is None


def test_autograd_notices_a_write(texture, device, torch):
    out = torch.ones(SHAPE, device=device)
    loss = (torch.ones(SHAPE, device=device, requires_grad=True) * out).sum()
    texture.decode(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(texture.decode(out=torch.empty_like(out)), out)


def test_torch_state_that_dlpack_drops_is_refused(texture, device, torch):
    negated = torch.ones(SHAPE, dtype=torch.complex64, device=device).conj().imag
    with pytest.raises(ValueError, match="source is lazily negated"):
        texture.compare(negated)
    with pytest.raises(ValueError, match="out requires grad"):
        texture.decode(out=torch.empty(SHAPE, device=device, requires_grad=True))
    with pytest.raises(ValueError, match=r"out must be .* got bfloat16"):
        texture.decode(out=torch.empty(SHAPE, dtype=torch.bfloat16, device=device))


def test_torch_tensors_without_memory_are_refused(on_cpu, torch):
    from torch._subclasses import FakeTensorMode

    fake = FakeTensorMode().from_tensor(torch.empty(SHAPE))
    for hollow in (fake, torch.empty(SHAPE, device="meta"), torch.zeros(SHAPE).to_sparse()):
        with pytest.raises(ValueError, match="decode: out "):
            on_cpu.decode(out=hollow)


def test_torch_tensors_train_where_they_are(device, torch):
    expected = compress(CASE.source(), steps=10, device=device).decode().numpy()
    for home in {"cpu", device}:
        texture = compress(torch.tensor(CASE.source(), device=home), steps=10, device=device)
        np.testing.assert_array_equal(texture.decode().numpy(), expected)


@pytest.mark.cuda
def test_tensors_on_the_wrong_device_are_named(on_cpu, torch):
    on_gpu = on_cpu.to("cuda:0")
    with pytest.raises(ValueError, match=r"out must be on cuda:0, .* got cpu"):
        on_gpu.decode(out=np.empty(SHAPE, np.uint8))
    with pytest.raises(ValueError, match=r"source must be on cpu, .* got cuda:0"):
        on_cpu.compare(torch.zeros(SHAPE, device="cuda:0"))
    with pytest.raises(ValueError, match="material must be on the CPU or on device='cpu'"):
        compress(torch.zeros(SHAPE, device="cuda:0"), device="cpu")
    with pytest.raises(ValueError, match="does not exist"):
        on_cpu.to(f"cuda:{torch.cuda.device_count()}")


@pytest.mark.cuda
def test_each_gpu_serves_its_own_tensors(on_cpu, torch):
    current = torch.cuda.current_device()
    for number in range(torch.cuda.device_count()):
        out = on_cpu.to(f"cuda:{number}").decode(out=torch.empty(SHAPE, device=number))
        np.testing.assert_allclose(out.cpu(), on_cpu.decode(dtype="float32").numpy(), atol=3e-3)
        assert torch.cuda.current_device() == current


@pytest.mark.cuda
def test_pinned_memory_is_on_the_cpu(on_cpu, torch):
    out = torch.empty(SHAPE, dtype=torch.uint8, pin_memory=True)
    np.testing.assert_array_equal(on_cpu.decode(out=out), on_cpu.decode().numpy())


@pytest.mark.cuda
def test_cupy_arrays_are_used_in_place(on_cpu, cupy):
    texture = on_cpu.to("cuda")
    expected = texture.compare(CASE.source())
    result = texture.compare(cupy.asarray(CASE.source()))
    assert isinstance(result.image, cupy.ndarray)
    np.testing.assert_array_equal(result.image.get(), expected.image)
    assert result.psnr() == pytest.approx(expected.psnr())

    managed = cupy.ndarray(SHAPE, np.uint8, cupy.cuda.malloc_managed(1200))
    texture.decode(out=managed)
    np.testing.assert_array_equal(managed.get(), expected.image)

    array = texture.decode()
    cupy.from_dlpack(array)[:] = 9
    assert (array.numpy() == 9).all()


def test_jax_arrays_are_read_and_never_written(texture, device, jax):
    source = jax.device_put(CASE.source(), jax.devices(device)[0])
    expected, result = texture.compare(CASE.source()), texture.compare(source)
    assert isinstance(result.image, lk.Array)
    assert result.psnr() == pytest.approx(expected.psnr())
    first, second = (jax.numpy.from_dlpack(result.image) for _ in range(2))
    assert first.unsafe_buffer_pointer() == second.unsafe_buffer_pointer()
    assert first.device == source.device
    np.testing.assert_array_equal(first, expected.image)
    with pytest.raises(ValueError, match="out must be writable"):
        texture.decode(out=source)
    assert compress(source, steps=2, device=device).shape == SHAPE

"""The upscaler's input stage."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deviations import assert_same, failures
from lightkiln import _native, upscaler
from lightkiln.bench import upscaler_accuracy as accuracy
from lightkiln.bench.upscaler_cases import (
    CASES,
    GOLDEN,
    PLANES,
    as_reference,
    feature_keywords,
    load_golden,
    make_case,
    make_frame,
    placed,
)
from lightkiln.reference import upscaler as reference
from lightkiln.reference.fp8 import dither_to_e4m3, e4m3_values, from_e4m3, to_e4m3
from lightkiln.reference.upscaler import CHANGE_SLOT, COLOR_SLOTS, HISTORY_SLOTS, STATE_SLOTS
from lightkiln.tensors import to_numpy

RECURRENT = ("history", "state", "previous_motion")
GUARD = 0xA5
STILL = {"jitter": (0, 0), "previous_jitter": (0, 0), "ldr": True}


@pytest.fixture
def sliceable(device, request):
    """Like `put`, but into a framework that has views."""
    if device == "cpu":
        return np.copy
    torch = request.getfixturevalue("torch")
    return lambda array: torch.tensor(array, device=device)


@pytest.fixture(params=[np.float16, np.float32])
def dtype(request):
    """Each device has one kernel for float16 planes, and another for any planes."""
    return request.param


@pytest.fixture
def embed(put):
    """From NumPy arrays to NumPy arrays, with the features."""
    return lambda frame: on_host(upscaler.embed(**placed(frame, put), features=True))


@pytest.fixture
def check(put):
    def compare(frame):
        assert failures(accuracy.embedding("", frame, put)) == []

    return compare


def on_host(result):
    return upscaler.Embedding(*map(to_numpy, result))


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_vectors(embed, shared_data, name, dtype):
    frame, golden = load_golden(shared_data, name)
    frame |= {plane: frame[plane].astype(dtype) for plane in PLANES if plane != "depth"}
    found = embed(frame | {"exact": True})
    assert accuracy.differing_share(found.tokens, golden["tokens"]) <= accuracy.TOKEN_SHARE
    assert (
        accuracy.differing_share(found.features, golden["features_fp8"]) <= accuracy.FEATURE_SHARE
    )
    assert failures(accuracy.judge(name, frame | {"exact": True}, found)) == []


def test_every_instruction_set_matches_reference(every_instruction_set):
    assert failures(accuracy.deviations("cpu")) == []


@pytest.mark.parametrize("exact", [False, True], ids=["fast", "exact"])
@pytest.mark.parametrize("name", CASES)
def test_cases_match_reference(check, name, exact):
    check(make_case(name) | {"exact": exact})


@pytest.mark.parametrize(
    "size",
    [(1, 1), (2, 2), (3, 3), (1, 33), (33, 1), (2, 31), (32, 3), (16, 17), (31, 32), (65, 33)],
    ids=str,
)
def test_tiny_frames_and_ragged_tiles(check, size, dtype):
    check(make_frame(size, dtype=dtype, exact=True))


@pytest.mark.parametrize(
    ("size", "output_size"),
    [((3840, 34), (7680, 68)), ((3840, 6), (5001, 9)), ((18, 2160), (25, 3001))],
    ids=str,
)
def test_positions_stay_precise_far_from_the_origin(check, size, output_size):
    check(make_frame(size, output_size=output_size, history_size=output_size, exact=True))


@pytest.mark.parametrize("size", [(0, 0), (0, 5), (40, 0)], ids=str)
def test_an_empty_frame_gives_empty_results(embed, size):
    found = embed(make_frame(size, output_size=(8, 8), history_size=(8, 8)))
    width, height = size
    columns, rows = (-(-side // 32) * 16 for side in size)
    shapes = [(rows, columns, 64), (3, height, width, 2), (2 * rows, 2 * columns, 32)]
    assert [array.shape for array in found] == shapes


@pytest.mark.parametrize("exact", [False, True], ids=["fast", "exact"])
def test_layouts_agree_with_and_without_features(embed, put, exact, dtype):
    frame = make_frame((70, 35), dtype=dtype, exact=exact)
    tokens, candidates, _ = embed(frame)
    for planar, expected in [(False, tokens), (True, reference.as_planes(tokens))]:
        found = upscaler.embed(**placed(frame, put), planar=planar)
        assert found.features is None
        assert_same(found[:2], (expected, candidates))


def test_the_defaults(check):
    frame = make_frame((30, 20), output_size=(50, 45))
    check({name: frame[name] for name in (*PLANES, "weights", "bias", "output_size")})


@pytest.mark.parametrize("size", [(40, 9), (16384, 2), (2, 16384)], ids=str)
def test_a_scene_that_moves_one_pixel_right_finds_itself(embed, size):
    """Motion points to where a pixel was, so it is (−1, 0): two output pixels to the left."""
    (width, height), frame = size, make_frame(size, **STILL)
    scene = np.random.default_rng(0).integers(0x20, 0x38, (height, width + 1, 4), np.uint8)
    before, now = (from_e4m3(codes).astype(np.float16) for codes in (scene[:, 1:], scene[:, :-1]))
    frame |= {"color": now, "history": before, "state": before}
    frame["motion"][:], frame["previous_motion"][:] = (-1, 0), (-2, 0)

    found = embed(frame)
    features = found.features[:height, :width]
    assert (found.candidates == (-2, 0)).all()
    for slots in (COLOR_SLOTS, *HISTORY_SLOTS):
        assert_array_equal(features[..., slots], scene[:, :-1, :3])
    assert_array_equal(features[:, 1:, STATE_SLOTS], scene[:, 1:-1])
    assert not features[:, 0, STATE_SLOTS].any()  # this column has just come into view
    assert not features[..., CHANGE_SLOT].any()


def test_a_still_scene_finds_itself_under_the_documented_jitter(embed):
    def ramps(jitter, scale=1):
        """Pixel p sees the scene at p + 0.5 − jitter."""
        seen = (np.indices((8 * scale, 8 * scale)).T + 0.5) / scale - jitter
        return (np.tile(seen, 2) / 8).astype(np.float16)

    jitter, previous = (0.25, -0.375), (-0.125, 0.5)
    frame = make_frame((8, 8), ldr=True, jitter=jitter, previous_jitter=previous)
    frame |= {"color": ramps(jitter), "history": ramps(0, scale=2), "state": ramps(previous)}
    frame["motion"][:] = 0
    inner = embed(frame).features[1:7, 1:7]
    for slots in (*HISTORY_SLOTS[:3], STATE_SLOTS[:3]):
        assert_array_equal(inner[..., slots], inner[..., COLOR_SLOTS])
    assert (inner[..., HISTORY_SLOTS[3]] != inner[..., COLOR_SLOTS]).any()


@pytest.mark.parametrize("reversed_depth", [False, True])
def test_depth_ties_go_to_the_centre_and_then_row_by_row(embed, reversed_depth, dtype):
    frame = make_frame((3, 3), dtype=dtype, motion_scale=(1, 1), reversed_depth=reversed_depth)
    frame["motion"][:] = np.arange(9).reshape(3, 3, 1)
    for depth, least, greatest in [
        ([5, 5, 5, 5, 5, 5, 5, 5, 5], 4, 4),
        ([5, 5, 1, 1, 5, 9, 9, 1, 9], 2, 5),
        ([1, 9, 1, 9, 1, 9, 1, 9, 1], 4, 1),
        ([np.nan, 5, 5, 5, 5, 5, 5, np.inf, -np.inf], 8, 7),
        ([1, 2, 3, 4, np.nan, 6, 7, 8, 9], 4, 4),
    ]:
        found = embed(frame | {"depth": np.array(depth, np.float32).reshape(3, 3)})
        expected = [greatest, least, 4] if reversed_depth else [least, greatest, 4]
        assert found.candidates[:, 1, 1, 0].tolist() == expected


@pytest.mark.parametrize("motion", [-0.5, 0.5, -0.501, 0.501])
def test_the_edge_of_the_screen_is_on_it(embed, motion, dtype):
    frame = make_frame((8, 4), dtype=dtype, **STILL)
    frame["color"][:], frame["history"][:], frame["state"][:], frame["motion"][:] = 0, 1, 1, motion
    expected = np.ones((4, 8))
    if abs(motion) > 0.5:
        edge = -1 if motion > 0 else 0
        expected[edge] = expected[:, edge] = 0
    found = from_e4m3(embed(frame).features[:4, :8, [*STATE_SLOTS, *np.ravel(HISTORY_SLOTS)]])
    assert (found == expected[..., None]).all()


@pytest.mark.parametrize("sizes", [(1600, 1920), (800, 1920), (1200, 1280), (1366, 1920), (7, 9)])
@pytest.mark.parametrize("side", [-1, 1])
def test_the_edge_is_on_the_screen_at_ratios_that_float32_rounds(embed, sizes, side):
    frame = make_frame((sizes[0], 2), output_size=(sizes[1], 2), **STILL)
    frame["state"][:], frame["motion"][:] = 1, 0
    jittered = embed(frame | {"jitter": (side / 2, 0)})
    frame["motion"][..., 0] = side / 2
    for result in jittered, embed(frame):
        assert (from_e4m3(result.features[:2, : sizes[0], STATE_SLOTS]) == 1).all()


@pytest.mark.parametrize("exposure", [1e-39, 1e30])
def test_an_extreme_exposure_that_does_not_change_leaves_the_history_alone(embed, exposure):
    frame = make_frame((20, 12), previous_exposure=None, jitter=(0, 0))
    frame["motion"][:] = 0
    found, expected = (embed(frame | {"exposure": each}).features for each in (exposure, 1))
    slots = np.ravel(HISTORY_SLOTS)
    assert accuracy.differing_share(found[:12, :20, slots], expected[:12, :20, slots]) < 1e-3


def test_settings_may_be_arrays_or_single_numbers():
    frame = make_frame((20, 12))
    plain = {"motion_scale": (3, 3), "motion_offset": (0.5, 0.5), "change_scale": 4}
    odd = {"motion_scale": np.array(3.0), "motion_offset": 0.5, "change_scale": np.array([4.0])}
    assert_array_equal(
        upscaler.embed(**frame, **odd).tokens, upscaler.embed(**frame, **plain).tokens
    )


def test_every_float16_is_dithered_as_the_reference_does(embed, dtype):
    """In LDR mode a color is its own feature, so no code may differ."""
    noise = np.random.default_rng(0).integers(0, 65536, (8, 16, 16), np.uint16)
    frame = make_frame((160, 160), dtype=dtype, ldr=True, reset=True, noise=noise)
    halves = np.resize(np.arange(65536, dtype=np.uint16), (160, 160, 3)).view(np.float16)
    with np.errstate(invalid="ignore"):
        frame["color"][..., :3] = halves
    tiled = reference.tiled_noise(as_reference(frame), noise)
    expected = dither_to_e4m3(np.where(np.isfinite(halves), halves, 0), tiled)
    found = embed(frame).features
    assert_array_equal(found[..., COLOR_SLOTS], expected)
    assert_array_equal(found[..., HISTORY_SLOTS[3]], expected)


@pytest.mark.parametrize("exact", [False, True], ids=["fast", "exact"])
def test_every_weight_code_reaches_its_token(embed, exact):
    """One feature of each position is 1 and the others are 0, so the sums are exact."""
    frame = make_frame((2, 2), exact=exact, **STILL)
    for plane in PLANES:
        frame[plane][:] = 0
    frame["state"][1, 0, 2], frame["bias"][:] = 1, 0
    codes = np.resize(np.flatnonzero(np.isfinite(e4m3_values())), (4, 64))
    for row in codes:
        frame["weights"][64 + STATE_SLOTS[2]] = row
        found = from_e4m3(embed(frame).tokens[0, 0])
        assert_array_equal(found, from_e4m3(row).clip(-6.5, 6.5))  # the code nearest to 2π


def test_only_the_exact_mode_rounds_between_groups(embed):
    """In float16, 1 + 2048 is 2048."""
    frame = make_frame((2, 2), ldr=True, reset=True)
    frame["color"][:], frame["bias"][:], frame["weights"][:] = 64, 1, 0
    frame["weights"][0], frame["weights"][96] = to_e4m3([32, -32])
    assert (from_e4m3(embed(frame | {"exact": True}).tokens) == 0).all()
    assert (from_e4m3(embed(frame).tokens) == 1).all()


@pytest.mark.parametrize("junk", [np.nan, np.inf, -60000])
def test_a_reset_is_a_fresh_start(embed, junk, dtype):
    frame = make_frame((35, 20), dtype=dtype, reset=True)
    fresh = embed(frame | dict.fromkeys(RECURRENT))
    assert_same(embed(frame), fresh)
    assert_same(embed(frame | {name: np.full_like(frame[name], junk) for name in RECURRENT}), fresh)


@pytest.mark.parametrize("ldr", [False, True], ids=["hdr", "ldr"])
@pytest.mark.parametrize("plane", ["color", "depth", "motion"])
def test_extreme_values_in_this_frame(check, plane, ldr, dtype):
    frame = make_frame((40, 30), dtype=dtype, ldr=ldr, exposure=3.0)
    extremes = [np.nan, np.inf, -np.inf, 65504, -65504, 1e-7, 0]
    frame[plane].reshape(-1)[::13] = np.resize(extremes, -(-frame[plane].size // 13))
    check(frame)


@pytest.mark.parametrize("plane", RECURRENT)
def test_a_last_frame_of_nans_gives_features_of_zero(check, plane, dtype):
    frame = make_frame((30, 20), dtype=dtype)
    frame[plane][:] = np.nan
    check(frame)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("plane", RECURRENT)
def test_a_bad_texel_of_the_last_frame_stays_local(embed, plane, value):
    frame = make_frame((64, 32))
    clean = embed(frame).tokens
    frame[plane][16, 10] = value
    found = embed(frame).tokens
    assert np.isfinite(from_e4m3(found)).all()
    near = np.s_[4:12, 1:9]  # motion reaches 4 pixels
    found[near] = clean[near]
    assert_array_equal(found, clean)


def view(array, layout, sliceable):
    """The values of `array`, laid out otherwise among NaNs."""
    height, width, *channels = array.shape
    if layout == "transposed":
        return sliceable(array.swapaxes(0, -1).copy()).swapaxes(0, -1)
    shape, window = {
        "pitched": ((height + 2, width + 16, *channels), np.s_[1:-1, 8:-8]),
        "odd-pitch": ((height, width + 1, *channels), np.s_[:, 1:]),
        "spread": ([2 * side for side in array.shape], (np.s_[1::2],) * array.ndim),
        "shifted": (array.size + 1, np.s_[1:]),
    }[layout]
    canvas = np.full(shape, np.nan, array.dtype)
    canvas[window] = array.reshape(canvas[window].shape)
    return sliceable(canvas)[window].reshape(array.shape)


@pytest.mark.parametrize("layout", ["pitched", "odd-pitch", "spread", "shifted", "transposed"])
def test_planes_may_have_any_strides(sliceable, layout, dtype):
    frame = make_frame((40, 19), dtype=dtype, history_size=(48, 25))
    views = {name: view(frame[name], layout, sliceable) for name in PLANES}
    found = upscaler.embed(**placed(frame, sliceable) | views, features=True)
    assert failures(accuracy.judge(layout, frame, found)) == []
    expected = reference.auto_exposure(frame["color"])
    assert_allclose(to_numpy(upscaler.auto_exposure(views["color"])), [expected], rtol=1e-5)


@pytest.mark.parametrize("plane", PLANES)
def test_one_plane_may_differ_from_the_rest(check, sliceable, plane):
    frame = make_frame((32, 19))
    check(frame | {plane: frame[plane].astype(np.float16 if plane == "depth" else np.float32)})
    shifted = placed(frame, sliceable) | {plane: view(frame[plane], "shifted", sliceable)}
    assert failures(accuracy.judge(plane, frame, upscaler.embed(**shifted, features=True))) == []


def test_numpy_planes_may_be_flipped_or_broadcast():
    frame = make_frame((40, 19))
    flipped = {name: frame[name][::-1] for name in PLANES}
    mirrored = {name: np.flip(frame[name]) for name in PLANES}
    broadcast = {name: np.broadcast_to(frame[name][:1], frame[name].shape) for name in PLANES}
    for views in (flipped, mirrored, broadcast):
        assert failures(accuracy.embedding("", frame | views, lambda array: array)) == []


@pytest.mark.parametrize("planar", [False, True], ids=["interleaved", "planar"])
@pytest.mark.parametrize("offset", [256, 257, 258, 260])
def test_outputs_may_lie_anywhere_and_nothing_else_is_touched(sliceable, offset, planar, dtype):
    frame = placed(make_frame((35, 33), dtype=dtype, planar=planar, features=True), sliceable)
    expected = on_host(upscaler.embed(**frame))
    canvases = [sliceable(np.full(a.size + 2 * offset, GUARD, a.dtype)) for a in expected]
    windows = [c[offset:-offset].reshape(a.shape) for c, a in zip(canvases, expected, strict=True)]
    found = upscaler.embed(**frame, out=upscaler.Embedding(*windows))
    assert all(result is window for result, window in zip(found, windows, strict=True))
    assert_same(found, expected)
    for canvas in map(to_numpy, canvases):
        assert (canvas[:offset] == GUARD).all()
        assert (canvas[-offset:] == GUARD).all()


def test_torch_gets_tensors_and_may_give_fp8_weights(torch, device, embed):
    frame = make_case("noisy")
    tensors = placed(frame, lambda array: torch.tensor(array, device=device))
    tensors["weights"] = tensors["weights"].view(torch.float8_e4m3fn)
    found = upscaler.embed(**tensors, features=True)
    assert all(isinstance(tensor, torch.Tensor) for tensor in found)
    assert_same(found, embed(frame))


@pytest.mark.cuda
def test_cupy_gets_its_own_arrays(cupy):
    frame = make_case("noisy")
    found = upscaler.embed(**placed(frame, cupy.asarray), features=True)
    assert all(isinstance(array, cupy.ndarray) for array in found)
    assert failures(accuracy.judge("cupy", frame, found)) == []


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


BAD_ARGUMENTS = [
    ("color", zeros(10, 12, 2)),
    ("color", zeros(10, 12, 4, dtype=np.float64)),
    ("depth", zeros(10, 11, dtype=np.float32)),
    ("depth", zeros(10, 12, dtype=np.int32)),
    ("motion", zeros(9, 12, 2)),
    ("motion", zeros(10, 12, 1)),
    ("state", zeros(12, 10, 4)),
    ("previous_motion", zeros(10, 13, 2)),
    ("history", zeros(10, 12, 2)),
    ("history", zeros(0, 12, 4)),
    *((name, None) for name in RECURRENT),
    ("weights", zeros(64, 128, dtype=np.uint8)),
    ("weights", zeros(128, 64)),
    ("bias", zeros(63)),
    ("noise", zeros(4, 16, 16, dtype=np.uint16)),
    ("noise", zeros(8, 16, 16, dtype=np.uint8)),
    *(("output_size", size) for size in [(0, 20), (24, -1), (24,), (24, 20, 1), (2**40, 20)]),
    *((name, v) for name in ("exposure", "previous_exposure") for v in (-1.0, np.nan, np.inf)),
    *((name, v) for name in ("change_scale", "change_gain") for v in (np.nan, np.inf)),
    *(
        (name, pair)
        for name in ("jitter", "previous_jitter", "motion_scale", "motion_offset")
        for pair in [(0, np.nan), (-np.inf, 0), (0, 0, 0)]
    ),
    ("jitter", zeros(3, dtype=np.float32)),
]


@pytest.mark.parametrize(("name", "value"), BAD_ARGUMENTS, ids=[name for name, _ in BAD_ARGUMENTS])
def test_a_bad_argument_is_named_before_anything_is_written(put, name, value):
    frame = make_frame((12, 10), features=True)
    blank = (
        zeros(16, 16, 64, dtype=np.uint8),
        zeros(3, 10, 12, 2),
        zeros(32, 32, 32, dtype=np.uint8),
    )
    out = upscaler.Embedding(*map(put, blank))
    with pytest.raises((ValueError, TypeError) if value is None else ValueError, match=name):
        upscaler.embed(**placed(frame | {name: value}, put), out=out)
    assert_same(out, blank)


@pytest.mark.parametrize("name", ["exposure", "previous_exposure", "reset", "frame"])
def test_a_scalar_of_two_elements_is_refused(embed, name):
    value = zeros(2, dtype=np.float32 if "exposure" in name else np.int32)
    with pytest.raises((TypeError, ValueError), match=name):
        embed(make_frame((4, 4)) | {name: value})


@pytest.mark.parametrize(("name", "value"), [("exposure", [-1]), ("jitter", [0, np.nan])])
def test_scalars_in_host_arrays_are_checked(put, name, value):
    with pytest.raises(ValueError, match=name):
        upscaler.embed(**placed(make_frame((4, 4)), put) | {name: np.array(value, np.float32)})


def test_an_output_of_another_size_or_layout_is_refused(put):
    frame = placed(make_frame((12, 10), features=True), put)
    out, larger = upscaler.embed(**frame), placed(make_frame((33, 10), features=True), put)
    for name, tensor in upscaler.embed(**larger)._asdict().items():
        with pytest.raises(ValueError, match=name):
            upscaler.embed(**frame, out=out._replace(**{name: tensor}))
    with pytest.raises(ValueError, match="tokens"):
        upscaler.embed(**frame, planar=True, out=out)


def test_candidates_cannot_overwrite_the_motion_that_is_read(sliceable):
    frame = placed(make_frame((12, 10)), sliceable)
    out = upscaler.embed(**frame)
    with pytest.raises(ValueError, match="overlap"):
        upscaler.embed(**frame | {"previous_motion": out.candidates[0]}, out=out)


@pytest.mark.parametrize("size", [(16385, 1), (1, 16385)], ids=str)
def test_a_side_that_is_too_long_is_refused(embed, size):
    with pytest.raises(ValueError, match="16384"):
        embed(make_frame(size, output_size=(8, 8), history_size=(8, 8)))


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        *((name, (0.375, -0.25), np.float32) for name in ("jitter", "previous_jitter")),
        *((name, v, np.float32) for name in ("exposure", "previous_exposure") for v in (0, 2.5)),
        *(("reset", value, kind) for value in (False, True) for kind in (bool, np.uint8, np.int32)),
        ("reset", 256, np.int32),
        ("frame", 14, np.int32),
        ("frame", -3, np.int32),
        ("frame", 2**40 + 5, np.int64),
    ],
)
def test_scalars_may_be_tensors(embed, check, name, value, dtype):
    frame = make_frame((20, 12), previous_exposure=None)
    check(frame | {name: value})
    assert_same(
        embed(frame | {name: np.array(value, dtype, ndmin=1)}), embed(frame | {name: value})
    )


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("value", [-2, np.nan, np.inf])
@pytest.mark.parametrize("name", ["exposure", "previous_exposure"])
def test_a_bad_exposure_on_the_gpu_counts_as_one(embed, name, value):
    frame = make_frame((20, 12))
    assert_same(embed(frame | {name: np.array([value], np.float32)}), embed(frame | {name: 1.0}))


@pytest.mark.cuda
def test_a_graph_replays_with_new_frames_and_scalars(torch):
    def step(index):
        frame = make_frame((70, 35), seed=index, reset=index % 2 == 0, frame=index + 6)
        frame["color"] *= np.float16(0.5**index)
        return frame | {"jitter": (0.1 * index, -0.3), "previous_jitter": (0.2, 0.11 * index)}

    def arrays(frame):
        kinds = {"jitter": "f4", "previous_jitter": "f4", "reset": "?", "frame": "i8"}
        scalars = {name: np.array(frame[name], kind, ndmin=1) for name, kind in kinds.items()}
        return scalars | {name: frame[name] for name in (*PLANES, "weights", "bias")}

    tensors = placed(arrays(step(0)), lambda array: torch.tensor(array, device="cuda"))
    exposures = {name: torch.ones(1, device="cuda") for name in ("exposure", "previous_exposure")}

    def run():
        exposures["previous_exposure"].copy_(exposures["exposure"])
        upscaler.auto_exposure(tensors["color"], out=exposures["exposure"])
        return upscaler.embed(**tensors, **exposures, output_size=(140, 70), features=True)

    run()  # uploads the dither table, which a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    for index in (1, 2, 3):
        frame = step(index) | {"previous_exposure": exposures["exposure"].item()}
        for name, array in arrays(frame).items():
            tensors[name].copy_(torch.from_numpy(array))
        graph.replay()
        frame["exposure"] = exposures["exposure"].item()
        assert frame["exposure"] == pytest.approx(reference.auto_exposure(frame["color"]), rel=1e-5)
        assert failures(accuracy.judge(f"replay {index}", frame, result)) == []


@pytest.mark.cuda
def test_torchs_busy_stream_is_used_without_waiting(torch):
    frame = placed(make_case("noisy"), lambda array: torch.tensor(array, device="cuda"))
    real = frame["color"].clone()

    def run():
        exposure = upscaler.auto_exposure(frame["color"])
        return upscaler.embed(**frame | {"exposure": exposure}, features=True)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = on_host(run())  # also loads the kernels, and fills this stream's memory pool
        frame["color"].zero_()
        torch.cuda._sleep(200_000_000)  # about 0.1 s
        frame["color"].copy_(real)
        found = run()
        assert not torch.cuda.current_stream().query()
        assert_same(found, expected)


def test_no_result_depends_on_the_number_of_threads():
    frame = make_frame((200, 130), smooth=True)
    incoming = np.random.default_rng(0).standard_normal((160, 224, 32), np.float32)

    def results():
        return (
            *upscaler.embed(**frame, features=True),
            *upscaler.features_backward(incoming, **feature_keywords(frame), deterministic=True),
            upscaler.auto_exposure(frame["color"]),
        )

    expected, (level, _, threads) = results(), _native.cpu_state()
    _native.configure_cpu(level, 1 if threads > 1 else 3)
    try:
        assert_same(results(), expected)
    finally:
        _native.configure_cpu(level, threads)

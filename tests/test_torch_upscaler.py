"""The upscaler's input stage in PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lightkiln as lk
from lightkiln.bench.results import relative_error
from lightkiln.bench.upscaler_cases import (
    CASES,
    PLANES,
    as_reference,
    make_case,
    make_frame,
    placed,
)
from lightkiln.reference import upscaler as reference
from lightkiln.reference.fp8 import from_e4m3, to_e4m3
from lightkiln.tensors import to_numpy

LEARNED = ("weights", "bias", "history", "state")
SCALARS = ("jitter", "previous_jitter", "exposure", "previous_exposure", "reset", "frame")
ROUNDING = 2e-4  # float32 against float64
HALF_ROUNDING = 1e-3  # of a gradient that is stored as float16
REORDERING = 2e-5  # float32 on both sides, summed in another order


@pytest.fixture
def put(torch, device):
    return lambda array: torch.tensor(array, device=device)


@pytest.fixture
def trainable(put):
    """A frame as tensors, with float32 weights and bias that round to the frame's own."""

    def convert(frame):
        masters = {"weights": from_e4m3(frame["weights"]) * 1.01, "bias": frame["bias"]}
        masters = {name: a.astype(np.float32) * np.float32(1.0001) for name, a in masters.items()}
        tensors = placed(frame | masters, put)
        for name in LEARNED:
            tensors[name].requires_grad_()
        return tensors

    return convert


@pytest.fixture
def frame(trainable):
    return trainable(make_frame((20, 12), dtype=np.float32, history_size=(25, 17)))


@pytest.fixture
def embed(torch):
    return lk.torch.upscaler.embed


@pytest.fixture
def results(torch):
    """The tokens of `function(**frame)`, and the gradients of their squares."""

    def run(function, frame):
        tokens = function(**frame).tokens
        learned = [frame[name] for name in LEARNED]
        return tokens.detach(), *torch.autograd.grad(tokens.square().sum(), learned)

    return run


@pytest.fixture
def deterministic(torch, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older versions insist
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_close(found, expected, tolerance=REORDERING):
    for index, (values, truth) in enumerate(zip(found, expected, strict=True)):
        assert tuple(values.shape) == tuple(truth.shape), index
        assert relative_error(to_numpy(values), to_numpy(truth)) < tolerance, index


def assert_is_inference(found, frame):
    tokens, candidates, _ = lk.upscaler.embed(**frame)
    values, expected = to_numpy(found.tokens), from_e4m3(to_numpy(tokens))
    assert_array_equal(values, expected)
    assert_array_equal(np.signbit(values), np.signbit(expected))
    assert_array_equal(to_numpy(found.candidates), to_numpy(candidates), strict=True)


def scalars_at(index):
    return {
        "jitter": (0.3 - 0.07 * index, 0.05 * index - 0.2),
        "previous_jitter": (0.37 - 0.07 * index, 0.05 * index - 0.25),
        "exposure": 0.7 + 0.1 * index,
        "previous_exposure": 0.6 + 0.1 * index,
        "reset": index % 3 == 2,
        "frame": index + 2,
    }


def exact_sums(frame, put):
    """The tokens' inputs and their sums before the clamp, from the kernel's own features."""
    codes = to_numpy(lk.upscaler.embed(**placed(frame, put), features=True).features)
    x = reference.token_inputs(codes)
    return x, x @ from_e4m3(frame["weights"]) + frame["bias"]


def exact_gradients(frame, put, incoming):
    x, sums = exact_sums(frame, put)
    to_sums = incoming * (abs(sums) <= 2 * np.pi)
    to_features = np.zeros((2 * x.shape[0], 2 * x.shape[1], 32))
    for index, part in enumerate(np.split(to_sums @ from_e4m3(frame["weights"]).T, 4, axis=-1)):
        to_features[index // 2 :: 2, index % 2 :: 2] = part
    recurrent = reference.features_backward(as_reference(frame), to_features)
    return np.einsum("rci,rco->io", x, to_sums), to_sums.sum((0, 1)), *recurrent


@pytest.mark.parametrize("name", CASES)
def test_tokens_are_those_of_inference(torch, embed, put, trainable, name):
    for exact, planar, dtype in [(False, False, torch.float32), (True, True, torch.float16)]:
        frame = make_case(name) | {"exact": exact, "planar": planar}
        found = embed(**trainable(frame), dtype=dtype)
        assert found.tokens.dtype == dtype
        assert (found.tokens.requires_grad, found.candidates.requires_grad) == (True, False)
        assert_is_inference(found, placed(frame, put))


def test_the_defaults_are_those_of_inference(embed, put):
    frame = placed(make_frame((20, 12)), put)
    frame = {name: frame[name] for name in (*PLANES, "weights", "bias", "output_size")}
    assert_is_inference(embed(**frame), frame)


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float64", "float8_e4m3fn", "uint8"])
def test_weights_may_have_any_dtype_and_strides(torch, embed, put, kind):
    frame, dtype = placed(make_frame((20, 12)), put), getattr(torch, kind)
    weights = frame["weights"].T.contiguous()
    if dtype.itemsize == 1:
        weights, bias = weights.view(dtype), frame["bias"].clone().requires_grad_()
    else:
        weights = lk.pixels.from_fp8(weights).to(dtype).requires_grad_()
        bias = frame["bias"].to(dtype, copy=True).requires_grad_()
    found = embed(**frame | {"weights": weights.T, "bias": bias})
    assert_is_inference(found, frame | {"bias": bias.detach().half()})
    found.tokens.mean().backward()
    assert bias.grad.any()
    assert weights.grad is None if dtype.itemsize == 1 else weights.grad.any()


@pytest.mark.parametrize("planar", [False, True], ids=["interleaved", "planar"])
@pytest.mark.parametrize("name", ["noisy", "float32", "float32-ldr", "odd-ratio", "reset"])
def test_gradients_match_reference(embed, put, trainable, name, planar):
    random = np.random.default_rng(1)
    frame = make_case(name) | {"noise": random.integers(0, 65536, (8, 16, 16), np.uint16)}
    frame["bias"][:4] = 500, -500, 6, -6
    sums = exact_sums(frame, put)[1]
    assert (abs(sums[..., :2]) > 7).all()
    assert ((abs(sums) > 6.26) & (abs(sums) < 6.28)).any()  # free, with a clamped token's value
    incoming = random.standard_normal(sums.shape, np.float32) * (abs(abs(sums) - 2 * np.pi) > 1e-4)

    tensors = trainable(frame)
    tokens = embed(**tensors, planar=planar).tokens
    tokens.backward(put(reference.as_planes(incoming) if planar else incoming))
    assert not tensors["weights"].grad[:, :2].any()
    for key, exact in zip(LEARNED, exact_gradients(frame, put, incoming), strict=True):
        found = tensors[key].grad
        assert exact.any() == (name != "reset" or key in LEARNED[:2])
        assert_close([found], [exact], ROUNDING if found.itemsize == 4 else HALF_ROUNDING)


@pytest.mark.parametrize("name", LEARNED)
def test_one_gradient_alone(embed, frame, results, monkeypatch, name):
    expected = results(embed, frame)[1 + LEARNED.index(name)]
    for key in LEARNED:
        frame[key].requires_grad_(key == name)
    if name in LEARNED[:2]:
        monkeypatch.delattr(lk.upscaler, "features_backward")
    embed(**frame).tokens.square().sum().backward()
    assert_close([frame[name].grad], [expected])


@pytest.mark.parametrize("kept", [None, "history", "state"])
def test_a_reset_needs_no_last_frame(embed, frame, results, kept):
    frame["reset"] = True
    expected = results(embed, frame)
    absent = {name: None for name in ("history", "state", "previous_motion") if name != kept}
    tokens = embed(**frame | absent).tokens
    tokens.square().sum().backward()
    assert_close([tokens, frame["weights"].grad, frame["bias"].grad], expected[:3])
    assert kept is None or not frame[kept].grad.any()


@pytest.mark.parametrize("planar", [False, True], ids=["interleaved", "planar"])
def test_a_sum_of_half_tokens_and_strided_planes(torch, embed, frame, planar):
    learned = [frame[name] for name in LEARNED]
    tokens = embed(**frame).tokens
    expected = torch.autograd.grad(tokens, learned, torch.ones_like(tokens))
    views = {name: frame[name].transpose(0, -1).contiguous().transpose(0, -1) for name in PLANES}
    tokens = embed(**frame | views, planar=planar, dtype=torch.float16).tokens
    # A sum's gradient has strides of zero.
    assert_close(torch.autograd.grad(tokens.sum(), learned), expected, HALF_ROUNDING)


def test_an_empty_frame_gives_zero_gradients(embed, trainable, results):
    frame = trainable(make_frame((0, 5), output_size=(8, 8), history_size=(8, 8)))
    tokens, *gradients = results(embed, frame)
    assert tokens.shape == (16, 0, 64)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("index", [0, 2], ids=["running", "reset"])
def test_scalars_may_be_arrays_or_tensors(torch, embed, put, frame, results, index):
    scalars = scalars_at(index)
    expected = results(embed, frame | scalars)
    for convert in (np.array, torch.tensor, put):
        given = {name: convert(value) for name, value in scalars.items()}
        assert_close(results(embed, frame | given), expected)


def test_autocast_changes_nothing(torch, device, embed, frame):
    def run():
        tokens = embed(**frame).tokens
        return tokens, *torch.autograd.grad(tokens.sin().sum(), [frame[name] for name in LEARNED])

    with torch.autocast(device, torch.bfloat16):
        found = run()
    assert_close(found, run())


def test_deterministic_gradients_repeat(torch, embed, trainable, results, deterministic):
    frame = trainable(make_frame((100, 70), dtype=np.float32, history_size=(7, 5)))
    assert all(map(torch.equal, results(embed, frame), results(embed, frame)))


def test_only_the_inputs_are_saved(torch, embed, frame):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        embed(**frame)
    given = {frame[name].data_ptr() for name in (*PLANES, "weights", "bias")}
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 2} == given


def test_gradients_flow_through_a_state_made_of_tokens(torch, embed, put, trainable):
    def state_of(tokens):
        """Sixteen channels of a token are the states of its 2x2 positions."""
        states = tokens[..., :16].reshape(16, 16, 2, 2, 4).swapaxes(1, 2)
        return states.reshape(32, 32, 4) / 8

    first = make_frame((32, 32), dtype=np.float32, reset=True)
    second = make_frame((32, 32), dtype=np.float32, seed=1, frame=4)
    second |= {name: first[name] for name in LEARNED[:2]}
    start = trainable(first)
    tokens, candidates = embed(**start)
    carried = {"state": state_of(tokens), "previous_motion": candidates[0]}
    shared = {name: start[name] for name in LEARNED[:2]}
    incoming = np.random.default_rng(2).standard_normal((16, 16, 64), np.float32)
    embed(**placed(second, put) | carried | shared).tokens.backward(put(incoming))

    late = exact_gradients(second | {k: to_numpy(v) for k, v in carried.items()}, put, incoming)
    to_tokens = np.zeros(incoming.shape)
    to_tokens[..., :16] = late[3].reshape(16, 2, 16, 2, 4).swapaxes(1, 2).reshape(16, 16, 16) / 8
    early = exact_gradients(first, put, to_tokens)
    expected = [early[0] + late[0], early[1] + late[1]]
    assert relative_error(late[0], expected[0]) > 100 * ROUNDING
    assert_close([start["weights"].grad, start["bias"].grad], expected, ROUNDING)


def planes_of(frame):
    return {name: frame[name] for name in (*PLANES, *SCALARS) if name in frame}


def test_the_module_exports_what_it_computes(torch, device, put):
    torch.manual_seed(0)
    stage = lk.torch.InputStage((50, 30), motion_scale=1.5, ldr=True, planar=True, device=device)
    assert {name: p.dtype for name, p in stage.state_dict().items()} == dict.fromkeys(
        ("weights", "bias"), torch.float32
    )
    frame = planes_of(placed(make_frame((20, 12), smooth=True), put))
    weights, bias = stage.quantized()
    assert_array_equal(to_numpy(weights), to_e4m3(to_numpy(stage.weights)), strict=True)
    inference = frame | stage.settings | {"weights": weights, "bias": bias}
    assert_is_inference(stage(**frame), inference)
    found = stage(**frame, ldr=False)
    assert_is_inference(found, inference | {"ldr": False})
    assert 0.2 < found.tokens.std() < 1


def test_training_recovers_a_teacher(torch, device, put):
    torch.manual_seed(0)
    teacher, student = (lk.torch.InputStage((64, 64)).to(device) for _ in range(2))
    *frames, unseen = (planes_of(placed(make_frame((32, 32), seed=s), put)) for s in range(9))
    teacher.requires_grad_(False).bias.copy_(torch.randn(64) / 2)

    def error(frame):
        return (student(**frame).tokens - teacher(**frame).tokens).square().mean()

    optimizer = torch.optim.Adam(student.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    before = error(unseen).item()
    for step in range(200):
        optimizer.zero_grad()
        error(frames[step % 8]).backward()
        optimizer.step()
        schedule.step()
    assert error(unseen).item() < 0.02 * before


def test_mistakes_are_named(torch, embed, put, frame):
    codes = put(np.zeros((128, 64), np.uint8)).view(torch.float8_e4m3fn)
    for error, message, change in [
        (TypeError, "color must be a torch.Tensor", {"color": np.zeros((12, 20, 4))}),
        (TypeError, "bias must be a torch.Tensor", {"bias": None}),
        (ValueError, "color must", {"color": frame["color"][..., :3]}),
        (ValueError, "state must", {"state": frame["state"].double()}),
        (ValueError, "history is needed", {"history": None}),
        (ValueError, "depth must be on .*meta", {"depth": frame["depth"].to("meta")}),
        (ValueError, "weights must", {"weights": frame["weights"].T}),
        (ValueError, "weights must be floats", {"weights": frame["weights"].int()}),
        (ValueError, "codes cannot receive", {"weights": codes.requires_grad_()}),
        (ValueError, "bias must be floats", {"bias": frame["bias"].int()}),
        (ValueError, "dtype must be", {"dtype": torch.bfloat16}),
        (ValueError, "output_size must be", {"output_size": 40}),
        (ValueError, "jitter must be 2 numbers", {"jitter": (0.1, 0.2, 0.3)}),
        (TypeError, "jitter must be plain numbers", {"jitter": (put(0.1), put(0.2))}),
        (ValueError, "exposure must be from 0", {"exposure": -1.0}),
        (TypeError, "exposure must be plain numbers", {"exposure": "auto"}),
        (TypeError, "reset must be True or False", {"reset": 0.5}),
        (TypeError, "frame must be an integer", {"frame": 1.5}),
    ]:
        with pytest.raises(error, match=message):
            embed(**frame | change)


@pytest.mark.parametrize(
    "name", ["color", "depth", "motion", "previous_motion", *SCALARS[:4], "change_gain"]
)
def test_a_gradient_is_never_dropped(torch, device, embed, frame, name):
    frame["change_gain"] = 0.25
    expected = embed(**frame).tokens
    frame[name] = torch.as_tensor(frame[name], device=device).requires_grad_()
    with pytest.raises(ValueError, match=f"embed: {name} cannot receive a gradient"):
        embed(**frame)
    with torch.no_grad():
        assert torch.equal(embed(**frame).tokens, expected)


# opcheck compares two backward passes more closely than unordered atomic sums agree.
@pytest.mark.parametrize("full", [False, True], ids=["least", "everything"])
def test_operators_pass_opcheck(torch, embed, put, frame, deterministic, full):
    def check(operator, *arguments):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}

    def arguments():
        return (
            frame["weights"] if full else lk.pixels.to_fp8(frame["weights"].detach()),
            frame["bias"],
            *(frame[name] if full else None for name in PLANES[3:]),
            None,
            [frame[name] for name in PLANES[:3]] + [scalar(frame[name]) for name in SCALARS],
            [40, 24],
            [2.0, 1.5] if full else None,
            [0.1, 0.0, 9.0, 0.25],
            [full, False, full],
        )

    frame["reset"], scalar, operators = not full, put if full else torch.tensor, torch.ops.lightkiln
    check(operators.upscaler_embed, *arguments(), full, torch.float32 if full else torch.float16)
    for name in LEARNED:
        frame[name].requires_grad_(False)
    incoming = put(np.random.default_rng(3).standard_normal((16, 16, 64), np.float32))
    check(operators.upscaler_embed_backward, *arguments(), incoming, [full, True, full, full])


@pytest.mark.parametrize(
    ("kind", "backend"), [("numbers", "inductor"), ("host", "aot_eager"), ("device", "inductor")]
)
def test_new_scalars_are_not_compiled_one_by_one(torch, embed, put, frame, results, kind, backend):
    torch.compiler.reset()
    compiled = torch.compile(embed, fullgraph=True, backend=backend)
    convert = {"numbers": lambda value: value, "host": torch.tensor, "device": put}[kind]
    # Numbers are constants in the first call and inputs from the second. The third is a reset.
    warm = 3 if kind == "numbers" else 1
    for index in range(7):
        given = frame | {name: convert(value) for name, value in scalars_at(index).items()}
        with torch.compiler.set_stance("default" if index < warm else "fail_on_recompile"):
            found = results(compiled, given)
        assert_close(found, results(embed, given))


def test_the_module_compiles_for_any_size(torch, device, put):
    torch.compiler.reset()
    stage = lk.torch.InputStage((140, 90), planar=True, device=device)
    compiled = torch.compile(stage, fullgraph=True, backend="aot_eager")
    for index, size in enumerate([(40, 35), (70, 45), (100, 67)]):
        frame = planes_of(placed(make_frame(size, history_size=(140, 90)), put))
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            both = compiled(**frame).tokens, stage(**frame).tokens
        assert torch.equal(*both)
        assert_close(*(torch.autograd.grad(t.sum(), [stage.weights, stage.bias]) for t in both))


def test_settings_may_vary_between_compiled_calls(torch, embed, frame):
    torch.compiler.reset()
    compiled = torch.compile(embed, fullgraph=True, backend="aot_eager")
    for value in (1.5, 2.5):
        given = frame | {"change_gain": value, "motion_scale": (value, -value)}
        assert torch.equal(compiled(**given).tokens, embed(**given).tokens)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_replays_with_new_frames_and_scalars(torch, embed, put, trainable, results):
    def frame_at(index):
        return trainable(make_frame((70, 35), dtype=np.float32, seed=index, **scalars_at(index)))

    held = frame_at(0)
    held |= {name: put(held[name]) for name in SCALARS[1:]}  # the jitter stays on the host
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(embed, held)  # uploads the dither table, which a capture cannot
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results(embed, held)
    for index in (1, 2, 3):
        frame = frame_at(index) | {"jitter": held["jitter"]}
        for name in (*PLANES, "weights", "bias", *SCALARS[1:]):
            held[name].detach().copy_(torch.as_tensor(frame[name]).detach())
        graph.replay()
        assert_close(replayed, results(embed, frame))


def test_overwriting_an_exposure_before_the_backward_pass_is_noticed(embed, frame):
    exposure = lk.upscaler.auto_exposure(frame["color"])
    tokens = embed(**frame | {"exposure": exposure}).tokens
    lk.upscaler.auto_exposure(2 * frame["color"], out=exposure)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tokens.sum().backward()


def test_a_bfloat16_history_gets_its_gradient(embed, frame):
    narrow = frame["history"].detach().bfloat16().requires_grad_()
    wide = narrow.detach().float().requires_grad_()
    for history in narrow, wide:
        embed(**frame | {"history": history}).tokens.sum().backward()
    assert wide.grad.any()
    assert relative_error(to_numpy(narrow.grad.float()), to_numpy(wide.grad)) < 2**-8


def test_the_weights_of_empty_slots_do_not_reach_the_gradients(embed, frame):
    spoiled = frame["weights"].detach().clone()
    spoiled[10] = float("nan")
    for weights in frame["weights"], spoiled.requires_grad_():
        embed(**frame | {"weights": weights}).tokens.sum().backward()
    assert spoiled.grad.any()
    assert relative_error(to_numpy(spoiled.grad), to_numpy(frame["weights"].grad)) < REORDERING

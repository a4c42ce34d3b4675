"""The voxel kernels' distance from their reference."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import voxels
from lightkiln.bench.placement import Put, uploader
from lightkiln.bench.results import Deviation, relative_error
from lightkiln.bench.voxel_cases import (
    BACKGROUND_CASES,
    CASES,
    FRAME_CASES,
    LENS_CASES,
    VOLUMES,
    Case,
    Floats,
    Shape,
    Spheres,
    Volume,
)
from lightkiln.reference import optimizers
from lightkiln.reference import voxels as reference
from lightkiln.tensors import Tensor, to_numpy
from lightkiln.testing.voxel_margins import clear_points, clear_rays
from lightkiln.testing.voxels import (
    GRADIENT_TOLERANCE,
    VALUE_TOLERANCE,
    as_reference,
    rounded_to_float32,
)

LOSSES = ("color", "depth", "alpha", "sparsity", "target", "beta", "total sparsity")

# These take a few float32 operations on exact inputs, with roots and inverses good to 2e-7.
_ARITHMETIC_TOLERANCE = 2e-6
# A sample within rounding of a cell's face, a threshold or the end of its ray may raise other
# voxels than the reference's does. Few cases have one; this allows the corners of two.
_STRAY_WEIGHTS = 16
_LARGEST = "largest, over the largest value"


def largest_error(found: Tensor, expected: NDArray[Any], where: Any = ...) -> float:
    """Over the largest expected value. Only the items at `where` count."""
    result = to_numpy(found)
    if result.shape != expected.shape:
        return np.inf
    error = abs(result[where].astype(np.float64) - expected[where]).max(initial=0)
    return float(error / (abs(expected).max(initial=0) or 1))


def _differing(kernel: str, case: object, found: Tensor, expected: NDArray[Any]) -> Deviation:
    wrong = np.count_nonzero(to_numpy(found) != expected)
    return Deviation(f"voxels.{kernel}", str(case), int(wrong), 0, "values that differ")


def _values(kernel: str, case: object, *errors: float) -> Deviation:
    error = float(np.max(errors))  # which keeps a NaN
    return Deviation(f"voxels.{kernel}", str(case), error, VALUE_TOLERANCE, _LARGEST)


def _norms(
    kernel: str, case: object, tolerance: float, *pairs: tuple[Tensor, NDArray[Any]]
) -> Deviation:
    error = float(np.max([relative_error(to_numpy(found), exact) for found, exact in pairs]))
    return Deviation(f"voxels.{kernel}", str(case), error, tolerance, "relative L2")


def _normal(seed: int, *shape: int) -> Floats:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def volumes(volume: Volume, put: Put) -> Iterator[Deviation]:
    links = volume.links()
    yield _differing("dilate", volume, voxels.dilate(put(links >= 0)), reference.dilate(links >= 0))
    for name in ("skip_codes", "distance_codes"):
        found = getattr(voxels, name)(put(links))
        yield _differing(name, volume, found, getattr(reference, name)(links))


def cubemaps(side: int, channels: int, put: Put) -> Iterator[Deviation]:
    """The directions include the middles, edges and corners of the faces."""
    faces = _normal(0, 6, side, side, channels)
    ties = np.delete(np.indices((3, 3, 3)).reshape(3, -1).T - 1, 13, axis=0)
    directions = np.concatenate([3 * ties, _normal(1, 1000, 3)], dtype=np.float32)
    for equiangular in (False, True):
        found = voxels.sample_cubemap(put(faces), put(directions), equiangular=equiangular)
        expected = reference.sample_cubemap(faces, directions, equiangular=equiangular)
        name = f"{side}x{channels}{'-equiangular' * equiangular}"
        yield _values("sample_cubemap", name, largest_error(found, expected))


def sampling(case: Case, put: Put, deterministic: bool = False) -> Iterator[Deviation]:
    grid, twin, points = case.grid(put), rounded_to_float32(case.twin()), case.points()
    found, expected = grid.sample(put(points)), reference.sample(twin, points)
    yield _values("sample", case, *map(largest_error, found, expected))

    points = points[clear_points(twin, points, 2e-4)]
    density, sh = _normal(0, len(points), 1), _normal(1, len(points), 3 * case.harmonics)
    slopes = reference.point_gradient(twin, points, density, sh)
    gradients = voxels.sample_backward(
        grid,
        put(points),
        density=put(density),
        sh=put(sh),
        to_points=True,
        deterministic=deterministic,
    )
    pairs = zip(gradients[:2], reference.sample_backward(twin, points, density, sh), strict=True)
    yield _norms("sample_backward", case, VALUE_TOLERANCE, *pairs, (gradients.points, slopes))

    shape = (7, 19, 10)
    in_its_box = replace(case.twin(), ndc=None)
    expected_density = reference.sample(in_its_box, voxel_centers(shape, *grid.box))[0]
    error = largest_error(voxels.dense_density(grid, shape), expected_density.reshape(shape))
    yield _values("dense_density", case, error)


def voxel_centers(shape: Shape, center: Any, radius: Any) -> NDArray[np.float64]:
    """[X * Y * Z, 3], in the world."""
    return np.asarray(((2 * np.indices(shape).reshape(3, -1).T + 1) / shape - 1) * radius + center)


def images(case: Case, put: Put) -> Iterator[Deviation]:
    twin, options, cameras = case.twin(), as_reference(case.options), case.cameras()
    views = [reference.camera_rays(view) for view in case.views()]
    origins, directions = np.concatenate(views, axis=1)
    shape = (len(cameras), cameras[0].height, cameras[0].width)
    clear = _most_of(clear_rays(twin, origins, directions, options), case).reshape(shape)
    exact = reference.render_rays(twin, origins, directions, options)
    expected = (
        exact.color.reshape(*shape, 3),
        *np.reshape([exact.depth, exact.alpha], (2, *shape)),
    )
    pairs = zip(case.grid(put).render(cameras)[:3], expected, strict=True)
    yield _values("render", case, *(largest_error(*pair, clear) for pair in pairs))


def rays(
    case: Case, put: Put, losses: tuple[str, ...] = LOSSES, deterministic: bool = False
) -> Iterator[Deviation]:
    twin, options = rounded_to_float32(case.twin()), as_reference(case.options)
    clear = _most_of(clear_rays(twin, *case.rays(), options), case)
    origins, directions = (vectors[clear] for vectors in case.rays())
    grid, given = case.grid(put), (put(origins), put(directions))
    found = voxels.render_rays(grid, *given, sparsity=True)
    exact = reference.render_rays(twin, origins, directions, options)
    yield _values("render_rays", case, *map(largest_error, found, vars(exact).values()))

    # The weights bring every loss's gradient to about the same size, so that none hides another.
    count, sparsity = len(origins), 1 / exact.sparsity.max()
    extent = exact.depth.max() if twin.ndc else max(case.radius)
    incoming = {
        "color": _normal(0, count, 3),
        "depth": _normal(1, count) / np.float32(extent),
        "alpha": _normal(2, count),
        "sparsity": _normal(3, count) * np.float32(sparsity),
        "target": _normal(4, count, 3) * np.float32(count),
    }
    incoming = {name: values for name, values in incoming.items() if name in losses}
    beta, sparsity = 0.05 * ("beta" in losses), sparsity * ("total sparsity" in losses)
    tensors: Mapping[str, Tensor] = {name: put(values) for name, values in incoming.items()}
    gradients = voxels.render_rays_backward(
        grid,
        *given,
        found,
        voxels.Rendering._make(map(tensors.get, voxels.Rendering._fields)),
        target=tensors.get("target"),
        beta=beta * count,
        sparsity=sparsity,
        to_rays=True,
        deterministic=deterministic,
    )
    squared_error = 2 * (exact.color - incoming.get("target", exact.color)) / (3 * count)
    expected = reference.render_rays_backward(
        twin,
        origins,
        directions,
        options,
        color=incoming.get("color", 0) + squared_error,
        depth=incoming.get("depth", 0),
        alpha=incoming.get("alpha", 0),
        sparsity=incoming.get("sparsity", 0) + sparsity,
        beta=beta,
    )
    names = ("density", "sh", "origins", "directions", *["background"] * bool(case.spheres))
    pairs = [(getattr(gradients, name), getattr(expected, name)) for name in names]
    yield _norms("render_rays_backward", case, GRADIENT_TOLERANCE, *pairs)
    yield _differing("touched", case, gradients.touched, expected.touched)


def _most_of(clear: NDArray[np.bool_], case: Case) -> NDArray[np.bool_]:
    if clear.mean() < 0.6:
        raise RuntimeError(f"compare: only {clear.mean():.0%} of the rays of {case} can be judged")
    return clear


def weights(case: Case, put: Put) -> Iterator[Deviation]:
    links, density, _ = case.arrays()
    dense, options = np.where(links >= 0, density[links.clip(0), 0], 0), case.options
    stop = 0.2 if options.stop_threshold else 0
    found = voxels.max_weights(
        put(dense),
        case.cameras(),
        case.center,
        case.radius,
        step_size=options.step_size,
        stop_threshold=stop,
        last_sample_opaque=options.last_sample_opaque,
        ndc=options.ndc,
    )
    expected = reference.max_weights(
        dense,
        case.views(),
        center=case.center,
        radius=case.radius,
        step_size=options.step_size,
        stop_thresh=stop,
        last_sample_opaque=options.last_sample_opaque,
    )
    wrong = int(np.count_nonzero(~(abs(to_numpy(found) - expected) <= VALUE_TOLERANCE)))
    # In a tiny grid, that many would be all of them.
    allowed = min(_STRAY_WEIGHTS, int(np.count_nonzero(expected)) // 20)
    yield Deviation("voxels.max_weights", str(case), wrong, allowed, "voxels that differ")


def variation(case: Case, put: Put, deterministic: bool = False) -> Iterator[Deviation]:
    """Over a list with repeats, that holds the first and the last voxel."""
    links, density, sh = case.arrays()
    occupied, random = np.flatnonzero(links >= 0), np.random.default_rng(0)
    before = (random.choice(occupied, 100) - random.integers(0, 2, 100)).clip(0)
    listed = np.concatenate([[0, links.size - 1], before, before[:9]])
    found = voxels.total_variation_backward(
        case.grid(put), put(listed), density_weight=0.7, sh_weight=3, deterministic=deterministic
    )
    to_density, first = reference.tv_gradient(
        links, density, listed, weight=0.7, ignore_empty=False
    )
    to_sh, second = reference.tv_gradient(links, sh, listed, weight=3, ignore_empty=True)
    pairs = (found.density, to_density), (found.sh, to_sh)
    # Terms of either sign cancel in a row, and a GPU adds them in any order.
    yield _norms("total_variation", case, 10 * _ARITHMETIC_TOLERANCE, *pairs)
    yield _differing("touched", f"{case}-variation", found.touched, first | second)


def background_variation(case: Case, put: Put, deterministic: bool = False) -> Iterator[Deviation]:
    """Over a list with repeats, that holds every corner of the volume."""
    assert case.spheres
    twin, random = case.spheres.twin(), np.random.default_rng(0)
    cells = np.arange(twin.links.size * case.spheres.layers).reshape(*twin.links.shape, -1)
    corners, drawn = cells[np.ix_(*[[0, -1]] * 3)].ravel(), random.choice(cells.size, 200)
    listed = np.concatenate([corners, drawn, drawn[:9]])
    found = voxels.background_variation_backward(
        case.grid(put), put(listed), color_weight=3, density_weight=0.7, deterministic=deterministic
    )
    expected = reference.background_tv_gradient(twin, listed, color_weight=3, density_weight=0.7)
    pair = (found.background, expected)
    yield _norms("background_variation", case, 10 * _ARITHMETIC_TOLERANCE, pair)


def background_resampling(put: Put, resolution: int | None) -> Iterator[Deviation]:
    """The threshold lies in the widest gap among the highest densities, so few texels pass."""
    spheres = Spheres(filled=1, rows=400)
    case, twin = Case("spheres", spheres=spheres), spheres.twin()
    whole = reference.resample_background(twin, resolution, threshold=-np.inf)
    highest = np.sort(whole.data[..., 3].max(axis=1))[-max(len(whole.data) // 15, 2) :]
    threshold = float(highest[np.diff(highest).argmax() :][:2].mean())
    found = voxels.resample_background(case.grid(put), resolution, threshold=threshold).background
    expected = reference.resample_background(twin, resolution, threshold=threshold)
    assert found
    name, links = f"{case}-to-{whole.links.shape[1]}", to_numpy(found.links).clip(-1)
    yield _differing("resample_background_links", name, links, expected.links)
    yield _values("resample_background", name, largest_error(found.data, expected.data))


def rmsprop(rows: int, columns: int, put: Put) -> Iterator[Deviation]:
    """Some moments and some gradients are zero, and some of each are tiny."""
    random = np.random.default_rng(0)
    values, moments, gradient = _normal(0, 3, rows, columns)
    scales = random.choice(np.array([0, 1e-8, 1, 1], np.float32), (2, rows, columns))
    state = (values, (moments * scales[0]) ** 2, gradient * scales[1])
    touched, tensors = np.arange(rows) % 3 != 1, [put(array) for array in state]
    voxels.rmsprop(tensors[0], tensors[1], tensors[2], put(touched), rate=0.3, decay=0.9)
    expected = optimizers.rmsprop(*state, touched, rate=0.3, beta=0.9)
    pairs = zip(tensors, expected, strict=True)
    yield _norms("rmsprop", f"{rows}x{columns}", _ARITHMETIC_TOLERANCE, *pairs)


def resampling(
    case: Case, put: Put, *, by_weight: bool = False, dilations: int = 1, max_voxels: int = 0
) -> Iterator[Deviation]:
    shape, cameras = (17, 11, 20), case.cameras() if by_weight else None
    threshold = 0.15 if by_weight else 0.6 * case.density[1]
    found = voxels.resample(
        case.grid(put),
        shape,
        threshold=threshold,
        cameras=cameras,
        dilations=dilations,
        max_voxels=max_voxels or None,
    )
    expected = reference.resample(
        case.twin(),
        shape,
        threshold=threshold,
        views=case.views() if by_weight else None,
        dilations=dilations,
        max_elements=max_voxels,
    )
    name = f"{case}-by-{'weight' if by_weight else 'density'}"
    yield _differing("resample_links", name, found.links, expected.links)
    errors = largest_error(found.density, expected.density), largest_error(found.sh, expected.sh)
    yield _values("resample", name, *errors)


def deviations(device: str) -> Iterator[Deviation]:
    """The first few cases. The tests take them all."""
    put = uploader(device)
    for volume in VOLUMES[8:12]:
        yield from volumes(volume, put)
    for case in CASES[:4]:
        for compare in (sampling, images, rays, weights, variation):
            yield from compare(case, put)
    for case in (*BACKGROUND_CASES[:2], *FRAME_CASES[:2]):
        for compare in (images, rays, background_variation if case.spheres else sampling):
            yield from compare(case, put)
    for case in LENS_CASES[:2]:
        yield from images(case, put)
    yield from background_resampling(put, 12)
    yield from cubemaps(5, 3, put)
    yield from rmsprop(129, 27, put)
    yield from resampling(CASES[0], put)
    yield from resampling(CASES[0], put, by_weight=True)

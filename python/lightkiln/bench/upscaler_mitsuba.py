"""Validation sequences from Mitsuba 3, a renderer that shares nothing with the training scenes'.

Shading is a real-time renderer's, and is a function of the ray alone: every delta light with its
shadow, an ambient term, and one mirror bounce. Input and truth sample the same function.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.bench.upscaler_archive import load_sequence, save_sequence
from lightkiln.bench.upscaler_props import Floats
from lightkiln.bench.upscaler_sets import SETS, Part, Set
from lightkiln.reference.upscaler import auto_exposure
from lightkiln.upscaler.jitter import jitter_sequence
from lightkiln.upscaler.sequence import Sequence

VERSION = 1  # in the cached files' names: raise it whenever the frames would change
OLDEST_LLVM = 17  # earlier ones abort the process on x86, unable to compile Dr.Jit's minimum

_SAMPLE_BITS = 6
_NEAR, _SKY_DISTANCE = 0.1, 1e5  # metres
_BRIGHTEST = 1000  # keeps highlights within float16


def mitsuba_sequences(cache: Path) -> list[Sequence]:
    """The four sequences. Those that `cache` lacks are rendered into it, which needs Mitsuba."""
    paths = {name: cache / f"mitsuba-{name}-v{VERSION}.npz" for name in SETS}
    for name, path in paths.items():
        if not path.exists():
            cache.mkdir(parents=True, exist_ok=True)
            save_sequence(path, render_set(name))
    return [load_sequence(path) for path in paths.values()]


def render_set(
    name: str,
    render_size: tuple[int, int] = (160, 96),
    output_size: tuple[int, int] = (320, 192),
    frames: int = 64,
) -> Sequence:
    """One of `SETS`, with reversed depth and one exposure throughout."""
    stage = _Stage(SETS[name](np.random.default_rng(list(name.encode()))))
    jitter = np.resize(jitter_sequence(render_size, output_size), (frames, 2))
    # A Hammersley set: one sample in each cell of 8×8, and in each of 64 rows and of 64 columns.
    count = 2**_SAMPLE_BITS
    points = [(i, int(f"{i:0{_SAMPLE_BITS}b}"[::-1], 2)) for i in range(count)]
    offsets = (np.array(points) + 0.5) / count
    planes = []
    for time in range(frames):
        stage.pose(time)
        offset = 0.5 - jitter[time : time + 1]
        images = stage.color(render_size, offset), stage.color(output_size, offsets)
        planes.append((*images, *stage.depth_and_motion(render_size, offset)))
    color, truth, depth, motion = map(np.stack, zip(*planes, strict=True))
    return Sequence(
        color=color.astype(np.float16),
        depth=depth.astype(np.float32),
        motion=motion.astype(np.float16),
        truth=truth.astype(np.float16),
        jitter=jitter,
        exposure=np.full(frames, auto_exposure(color), np.float32),
        reset=np.arange(frames) == 0,
        reversed_depth=True,
        name=name,
    )


class _Stage:
    """A set loaded into Mitsuba, at one time."""

    def __init__(self, described: Set) -> None:
        import drjit
        import mitsuba

        mitsuba.set_variant("llvm_ad_rgb")
        self.mi: Any = mitsuba
        self.dr: Any = drjit
        if (found := self.dr.detail.llvm_version()[0]) < OLDEST_LLVM:
            raise RuntimeError(
                f"Mitsuba needs LLVM {OLDEST_LLVM} or later for these scenes, got {found}: "
                "set DRJIT_LIBLLVM_PATH to a newer libLLVM"
            )
        self.set, self.time = described, 0
        self.lights = [self.mi.load_dict(light) for light in described.lights]
        meshes = {f"part{i}": self._mesh(f"part{i}", p) for i, p in enumerate(described.parts)}
        lights = {f"light{i}": light for i, light in enumerate(self.lights)}
        sky = {"type": "envmap", "bitmap": self.mi.Bitmap(described.sky.astype(np.float32))}
        self.scene = self.mi.load_dict({"type": "scene", "sky": sky, **meshes, **lights})
        self.parameters = self.mi.traverse(self.scene)

    def _mesh(self, name: str, part: Part) -> Any:
        mi, mesh, color = self.mi, part.mesh, np.asarray(part.color, np.float32).clip(0, 1)
        texture = {"type": "rgb", "value": np.resize(color, 3).tolist()}
        if color.ndim == 3:
            texture = {"type": "bitmap", "bitmap": mi.Bitmap(color), "raw": True}
        material: dict[str, Any] = {"type": "diffuse", "reflectance": texture}
        if part.roughness is not None:
            material = {"type": "principled", "base_color": texture}
            material |= {"roughness": part.roughness, "metallic": float(part.metallic)}
        properties = mi.Properties()
        properties["bsdf"] = mi.load_dict({"type": "twosided", "material": material})
        count = len(mesh.vertices)
        result = mi.Mesh(name, count, len(mesh.faces), properties, True, True)
        for attribute, values in (("travel", 0), ("mirror", part.mirror), ("glow", part.glow)):
            per_vertex = np.broadcast_to(np.asarray(values, np.float32), (count, 3))
            result.add_attribute(f"vertex_{attribute}", 3, per_vertex.ravel().tolist())
        parameters = mi.traverse(result)
        parameters["vertex_positions"] = self._floats(mesh.vertices)
        parameters["vertex_texcoords"] = self._floats(mesh.uv)
        parameters["faces"] = mi.UInt32(mesh.faces.astype(np.uint32).ravel())
        parameters.update()
        return result

    def _floats(self, values: Floats) -> Any:
        return self.mi.Float(values.astype(np.float32).ravel())

    def pose(self, time: int) -> None:
        self.time = time
        for i, part in enumerate(self.set.parts):
            if part.move:
                now, before = (part.move(part.mesh.vertices, t) for t in (time, time - 1))
                self.parameters[f"part{i}.vertex_positions"] = self._floats(now)
                self.parameters[f"part{i}.vertex_travel"] = self._floats(before - now)
        self.parameters.update()

    def _camera(self, time: int, size: tuple[int, int]) -> tuple[Floats, Floats, float]:
        """The eye; the right, down and forward axes; the focal length in pixels."""
        eye, target = np.array(self.set.camera(time), np.float64)
        right = np.cross(target - eye, (0, 1, 0))
        axes = np.array([right, np.cross(target - eye, right), target - eye])
        focal = size[0] / 2 / math.tan(math.radians(self.set.fov) / 2)
        return eye, axes / np.linalg.norm(axes, axis=1, keepdims=True), focal

    def _rays(self, size: tuple[int, int], offsets: Floats) -> Any:
        """For each pixel in turn, a ray at each of `offsets` [N, 2] from its corner."""
        mi, dr = self.mi, self.dr
        eye, axes, focal = self._camera(self.time, size)
        origin, right, down, forward = (mi.Vector3f(*row.tolist()) for row in (eye, *axes))
        dr.make_opaque(origin, right, down, forward)  # as literals, each frame would compile anew
        index = dr.arange(mi.UInt32, size[0] * size[1] * len(offsets))
        pixel = index // len(offsets)
        offset = dr.gather(mi.Vector2f, self._floats(offsets), index % len(offsets))
        x = mi.Float(pixel % size[0]) + offset.x - size[0] / 2
        y = mi.Float(pixel // size[0]) + offset.y - size[1] / 2
        return mi.Ray3f(mi.Point3f(origin), dr.normalize(x * right + y * down + focal * forward))

    def _intersect(self, rays: Any, active: Any = True) -> Any:
        return self.scene.ray_intersect(rays, self.mi.RayFlags.All, True, active)

    def _shade(self, hit: Any, active: Any) -> Any:
        mi, dr = self.mi, self.dr
        solid, bsdf = active & hit.is_valid(), hit.bsdf()
        color = dr.select(active & ~solid, self.scene.environment().eval(hit, active & ~solid), 0)
        color += hit.shape.eval_attribute_3("vertex_glow", hit, solid)
        upward = dr.mulsign(hit.sh_frame.n.y, hit.wi.z)
        ambient = mi.Color3f(*self.set.ambient) * (0.75 + 0.25 * upward)
        color += dr.select(solid, ambient * bsdf.eval_diffuse_reflectance(hit, solid), 0)
        for light in self.lights:
            toward, arriving = light.sample_direction(hit, mi.Point2f(0.5), solid)
            direction = hit.to_local(toward.d)
            lit = solid & (direction.z * hit.wi.z > 0)
            lit &= ~self.scene.ray_test(hit.spawn_ray_to(toward.p), True, lit)
            color += dr.select(lit, arriving * bsdf.eval(mi.BSDFContext(), hit, direction, lit), 0)
        return color

    def color(self, size: tuple[int, int], offsets: Floats) -> NDArray[np.float32]:
        """[H, W, 3]: the mean over `offsets`."""
        mi, dr = self.mi, self.dr
        hit = self._intersect(self._rays(size, offsets))
        color = self._shade(hit, mi.Bool(True))
        if any(np.any(part.mirror) for part in self.set.parts):
            tint = hit.shape.eval_attribute_3("vertex_mirror", hit, hit.is_valid())
            mirrors = dr.max(tint) > 0
            bounce = self._intersect(hit.spawn_ray(hit.to_world(mi.reflect(hit.wi))), mirrors)
            color += tint * self._shade(bounce, mirrors)
        color = dr.clip(color, 0, _BRIGHTEST)
        dr.eval(color)
        sums = [dr.block_sum(channel, len(offsets)).numpy() for channel in color]
        return np.asarray(np.stack(sums, axis=-1).reshape(size[1], size[0], 3) / len(offsets))

    def depth_and_motion(self, size: tuple[int, int], offset: Floats) -> tuple[Floats, Floats]:
        rays = self._rays(size, offset)
        hit = self._intersect(rays)
        point = self.dr.select(hit.is_valid(), hit.p, rays(_SKY_DISTANCE))
        travel = hit.shape.eval_attribute_3("vertex_travel", hit, hit.is_valid())
        self.dr.eval(point, travel)
        points, travels = (v.numpy().T.reshape(size[1], size[0], 3) for v in (point, travel))

        def project(world: Floats, time: int) -> tuple[Floats, Floats]:
            eye, axes, focal = self._camera(time, size)
            seen = (world - eye) @ axes.T
            return focal * seen[..., :2] / seen[..., 2:], seen[..., 2]

        now, distance = project(points, self.time)
        before, _ = project(points.astype(np.float64) + travels, self.time - 1)
        return _NEAR / distance, before - now

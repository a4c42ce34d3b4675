"""Tiny stand-ins for the files that the manual's readers bring."""

import json
import re
import struct

import numpy as np

import lightkiln as lk
from lightkiln.textures.synthetic import brick_wall
from panning import panning
from scene_files import photograph_corner, put_image
from texture_images import write
from voxel_fits import capture
from voxel_scene import balls, write_scene


def material(folder):
    """Named as ambientCG names its maps."""
    texels = brick_wall(64).texels
    maps = {
        "Color": texels[..., :3],
        "NormalGL": texels[..., 3:6],
        "Roughness": texels[..., 7:8],
        "Displacement": texels[..., 8:],
        "Opacity": np.where(texels[..., 8:] > 100, 255, 0).astype(np.uint8),
    }
    write(folder, {f"{folder.name}_1K_{name}.png": pixels for name, pixels in maps.items()})


def texture(file):
    """Of `material`."""
    material(source := file.with_name("source"))
    lk.textures.compress(lk.textures.load_material(source), steps=400, device="cpu").save(file)


def helmet(file):
    """A .glb of two materials, with their images beside it."""
    material(maps := file.with_name("maps"))
    document = {
        "asset": {"version": "2.0"},
        "materials": [
            {"name": "Lenses", "pbrMetallicRoughness": {"baseColorTexture": {"index": 0}}},
            {"name": "Leather", "normalTexture": {"index": 1}},
        ],
        "textures": [{"source": 0}, {"source": 1}],
        "images": [{"uri": f"maps/{maps.name}_1K_{name}.png"} for name in ("Color", "NormalGL")],
    }
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    file.write_bytes(struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text), len(text), b"JSON") + text)


def bounded_scene(folder):
    write_scene(balls(), folder)


def unbounded_scene(folder):
    write_scene(capture("unbounded"), folder)


def photos(folder):
    """With no poses."""
    for at, angle in enumerate(np.linspace(0.4, 1.2, 6)):
        eye = 3 * np.cos(angle), 3 * np.sin(angle), 2 + angle % 0.3
        camera = lk.Camera.look_at(eye, (0, 0, 0.3), size=(320, 240))
        put_image(folder / f"{at}.png", photograph_corner(camera))


def grid(file):
    lk.voxels.fit(balls(), resolution=64, steps=100, device="cpu").save(file)


def cloud(file):
    lk.spheres.fit(balls(), steps=60, device="cpu").save(file)


def frames(folder):
    lk.upscaler.save_sequence(folder, panning())


def readme_variables():
    return {
        "uv": np.random.default_rng(0).random((8, 2), np.float32),
        "lod": 0.5,
        "color": np.full((1080, 1920, 4), 0.25, np.float16),
        "depth": np.ones((1080, 1920), np.float32),
        "motion": np.zeros((1080, 1920, 2), np.float16),
    }


FILES = {
    name: make
    for make, names in {
        material: ["Bricks076C", "Fence007A", "FlightHelmet", "spiaggia_di_mondello"],
        helmet: ["helmet.glb"],
        texture: ["bricks.lkt"],
        bounded_scene: ["lego"],
        unbounded_scene: ["fox", "garden"],
        photos: ["photos"],
        grid: ["lego.lkv"],
        cloud: ["lego.lks"],
        frames: ["shot", "shot1", "shot2"],
    }.items()
    for name in names
}
# For a page whose examples use variables that they do not define, a function that gives those.
VARIABLES = {"README.md": readme_variables}


def needed_by(code):
    """The FILES that it names, but not those that it first names as an output."""
    for name in FILES:
        first = re.search(rf"""(-o |save\(["'])?(?<![\w./-]){re.escape(name)}(?![\w.-])""", code)
        if first and not first[1]:
            yield name

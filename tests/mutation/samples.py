"""Sound inputs. Each function writes one into an empty folder, and gives the path to load."""

import base64
import gzip
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import Image

import lightkiln as lk
import test_voxel_checkpoint_file as fits
from lightkiln.images import write_image
from lightkiln.layouts.points import write_points
from lightkiln.scene import Points
from lightkiln.voxels.fitting import _checksum
from mutation.files import IMAGE_SIZE, glb, is_container, opened, sealed
from scene_files import KEPT, picture, put_image, put_images, write_transforms
from test_scene_nsvf_llff import write_llff, write_nsvf
from texture_images import noise, write

DATA = Path(__file__).parents[1] / "data"
_VIEWS = 3


def _noise(count, dtype=np.uint8):
    return noise(count, dtype, IMAGE_SIZE[::-1])


def _put(file, data):
    file.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return file


def stored_bytes(file):
    return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()


def stored_format(file):
    """The name of its reader. Files of other formats than ours go by their suffix."""
    data = stored_bytes(file)
    return opened(data)[0]["format"] if is_container(data) else file.suffix


def stored(file, folder):
    return _put(folder / file.name.removesuffix(".gz"), stored_bytes(file))


def scene_of_checkpoint(tensors):
    return fits.capture() if "poses" in tensors else fits.scene()


def stored_fit(file, folder):
    """As a checkpoint of a scene that is at hand, whichever it was made from."""
    header, tensors = opened(stored_bytes(file))
    header["request"]["scene"] = _checksum(scene_of_checkpoint(tensors))
    return _put(folder / file.name.removesuffix(".gz"), sealed(header, tensors))


def _grid():
    return lk.voxels.load(DATA / "voxel-fit-v2.checkpoint", "cpu")


def exact_grid(folder):
    _grid().save(folder / "grid.lkv", precision=0)
    return folder / "grid.lkv"


def forward_grid(folder):
    grid, frame = _grid(), lk.voxels.Frame((0, 0, -3), np.eye(3).tolist())
    options = lk.voxels.Options(ndc=(2, 2), ndc_frame=frame)
    lk.voxels.Grid(grid.links, grid.density, grid.sh, options=options).save(folder / "grid.lkv")
    return folder / "grid.lkv"


def svox2(save, folder):
    grid = _grid()
    save(
        folder / "grid.npz",
        links=grid.links.numpy(),
        density_data=grid.density.numpy(),
        sh_data=grid.sh.numpy().astype(np.float16),
        center=np.zeros(3, np.float32),
        radius=np.ones(3, np.float32),
        basis_type=1,
        background_links=grid.background.links.numpy(),
        background_data=grid.background.data.numpy(),
    )
    return folder / "grid.npz"


def ply(form, folder):
    """A mesh's points, without radii."""
    points = np.random.default_rng(0).random((6, 3), np.float32)
    header = (
        f"ply\nformat {form} 1.0\nelement vertex 6\n"
        + "".join(f"property float {name}\n" for name in "xyz")
        + "element face 2\nproperty list uint int vertex_indices\nend_header\n"
    )
    faces = np.array([[3, 0, 1, 2], [3, 3, 4, 5]], "<i4")
    text = "".join(" ".join(map(str, row)) + "\n" for row in [*points, *faces])
    body = text.encode() if form == "ascii" else points.tobytes() + faces.tobytes()
    return _put(folder / "mesh.ply", header.encode() + body)


def our_ply(folder):
    lk.spheres.load(ply("ascii", folder)).save(folder / "mesh.ply")
    return folder / "mesh.ply"


def image(suffix, channels, dtype, folder):
    write_image(folder / f"image{suffix}", _noise(channels, dtype))
    return _undated(folder / f"image{suffix}")


def _undated(file):
    """So that a seed gives the same input on any day."""
    date = rb"\d{4}:\d\d:\d\d [ \d]\d:\d\d:\d\d"
    return _put(file, re.sub(date, b"2000:01:01 00:00:00", file.read_bytes()))


def pillow_image(suffix, mode, options, folder):
    Image.fromarray(picture(0)).convert(mode).save(folder / f"image{suffix}", **options)
    return folder / f"image{suffix}"


def tiled(suffix, folder):
    buffer = oiio.ImageBuf(_noise(3, np.float32))
    buffer.set_write_tiles(16, 16)
    assert buffer.write(str(folder / f"image{suffix}"))
    return _undated(folder / f"image{suffix}")


def jxl(folder):
    assert oiio.ImageBuf(_noise(3)).write(str(folder / "image.jxl"))
    return folder / "image.jxl"


def material_folder(folder):
    maps = {"a_color.png": _noise(4), "a_normal.png": _noise(3, np.uint16), "a_ao.png": _noise(1)}
    return write(folder, maps | {"mips/a_color.01.png": _noise(4)[::2, ::2]})


def manifest(folder):
    write(folder, {"a.png": _noise(4), "a1.png": _noise(4)[::2, ::2], "b.1001.png": _noise(3)})
    color = {"name": "a", "isSRGB": True, "semantics": {"Albedo": "RGB", "Alpha": "A"}}
    other = {"channelSwizzle": "GB", "firstChannel": 5, "verticalFlip": True, "bcFormat": "BC5"}
    entries = [
        {"fileName": "a.png", "lossFunctionScale": [1, 2, 1, 0.5]} | color,
        {"fileName": "a1.png", "name": "a", "mipLevel": 1},
        {"fileName": "b.<UDIM>.png"} | other,
    ]
    return _put(folder / "manifest.json", {"width": 24, "height": 16, "textures": entries})


def gltf(binary, folder):
    """With an image in a file, one in a buffer and one in a data: URI."""
    data = (write(folder, {"a.png": _noise(4)}) / "a.png").read_bytes()
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    moved = {"texCoord": 1, "extensions": {"KHR_texture_transform": {"texCoord": 0}}}
    material = {
        "name": "wall",
        "alphaMode": "MASK",
        "pbrMetallicRoughness": {"baseColorTexture": {"index": 0}},
        "normalTexture": {"index": 1} | moved,
        "extensions": {"KHR_materials_sheen": {"sheenColorTexture": {"index": 2}}},
    }
    document = {
        "asset": {"version": "2.0"},
        "materials": [material],
        "textures": [{"source": at} for at in range(3)],
        "images": [{"uri": "a.png"}, {"bufferView": 0, "name": "bumps"}, {"uri": uri}],
        "bufferViews": [{"buffer": 0, "byteOffset": 0, "byteLength": len(data)}],
        "buffers": [{"byteLength": len(data)} | ({} if binary else {"uri": "a.png"})],
    }
    if binary:
        return _put(folder / "a.glb", glb(json.dumps(document).encode(), data))
    return _put(folder / "a.gltf", document)


def sequence(folder):
    for at in range(2):
        planes = {"color": _noise(3), "motion": _noise(3, np.uint16), "truth": _noise(3)}
        write(folder, {f"{plane}/{at}.png": pixels for plane, pixels in planes.items()})
        (folder / "depth").mkdir(exist_ok=True)
        np.save(folder / f"depth/{at}.npy", _noise(1, np.float32))
    motion = {"space": "uv", "y_up": True, "includes_jitter": True, "range": [-1, 1], "scale": 0.1}
    fields = {"version": 1, "jitter": [[0.25, -0.25], [0, 0.5]], "jitter_sign": [1, -1]}
    fields |= {"exposure": [1.0, 2.0], "reset": [True, False], "ldr": True, "loops": True}
    _put(folder / "sequence.json", fields | {"motion": motion, "output_size": IMAGE_SIZE})
    return folder


def nerfstudio(folder):
    put_image(folder / "mask.png", KEPT)
    write_points(folder / "points.ply", Points(np.eye(3), np.eye(3, dtype=np.uint8)))
    write_transforms(
        folder,
        [{"mask_path": "mask.png"}, {"fl_x": 30.0, "distortion_params": [0.01] * 6}, {}],
        camera_model="OPENCV",
        k1=0.05,
        is_fisheye=False,
        ply_file_path="points.ply",
        test_filenames=["images/2.png"],
        lightkiln_near=1.0,
        lightkiln_box=[[0.0, 1.0, 2.0], [2.0, 3.0, 4.0]],
    )
    return folder


def blender(folder):
    absent = dict.fromkeys(("fl_x", "fl_y", "cx", "cy", "w", "h"))
    for split in "train", "test":
        file = write_transforms(folder, [{}] * _VIEWS, camera_angle_x=0.9, **absent)
        file.rename(folder / f"transforms_{split}.json")
    return folder


def nsvf(folder):
    write_nsvf(folder, ["0_a", "0_b", "1_c"], "25 12 8 0\n0 0 0\n1\n16 24\n")
    (folder / "bbox.txt").write_text("0 1 2 2 3 4 0.4\n")
    return folder


def llff(folder):
    write_llff(folder)
    return folder


def colmap(form, folder):
    from test_scene_colmap import LENSES, write_model  # which skips without pycolmap

    write_model(folder / "sparse/0", LENSES[2 : 2 + _VIEWS], form)
    put_images(folder / "images", _VIEWS)
    return folder


def photos(folder):
    pytest.importorskip("pycolmap")
    put_images(folder, _VIEWS)
    return folder


IMAGES = {
    "png": partial(image, ".png", 4, np.uint16),
    "palette-png": partial(pillow_image, ".png", "P", {"transparency": 0}),
    "jpeg": partial(image, ".jpg", 3, np.uint8),
    "progressive-jpeg": partial(pillow_image, ".jpg", "RGB", {"progressive": True}),
    "tiff": partial(image, ".tif", 3, np.uint16),
    "lzw-tiff": partial(pillow_image, ".tif", "P", {"compression": "tiff_lzw"}),
    "dds": partial(pillow_image, ".dds", "RGBA", {}),
    "exr": partial(image, ".exr", 4, np.float16),
    **{name: partial(image, f".{name}", 3, np.float32) for name in ("hdr", "pfm")},
    **{name: partial(image, f".{name}", 3, np.uint8) for name in ("tga", "bmp", "ppm", "webp")},
    "lossless-webp": partial(pillow_image, ".webp", "RGBA", {"lossless": True}),
    "jp2": partial(pillow_image, ".jp2", "RGB", {}),
    "gif": partial(pillow_image, ".gif", "P", {}),
    "jxl": jxl,
    "tiled-exr": partial(tiled, ".exr"),
    "tiled-tiff": partial(tiled, ".tif"),
}

import base64
import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from lightkiln.textures import load_material, load_materials
from texture_images import GREY, RGB, RGBA, write

FIRST, SECOND = {"index": 0}, {"index": 1}
COLORED = {"pbrMetallicRoughness": {"baseColorTexture": FIRST}}


@pytest.fixture
def png(tmp_path):
    return (write(tmp_path, {"ž a.png": RGBA, "b.png": RGB}) / "ž a.png").read_bytes()


@pytest.fixture
def gltf(tmp_path, png):
    """Writes one whose first texture is RGBA and second RGB; a .glb if given its `binary`."""

    def write_gltf(*materials, binary=None, **root):
        document = {
            "asset": {"version": "2.0"},
            "materials": materials,
            "textures": [{"source": 0}, {"source": 1}],
            "images": [{"uri": "%C5%BE%20a.png"}, {"uri": "b.png"}],
        }
        data = json.dumps(document | root).encode()
        path = tmp_path / ("a.gltf" if binary is None else "a.GLB")
        if binary is not None:
            data = chunk(b"JSON", data, b" ") + chunk(b"BIN\0", binary, b"\0")
            data = b"glTF" + struct.pack("<II", 2, 12 + len(data)) + data
        path.write_bytes(data)
        return path

    return write_gltf


def chunk(kind, data, padding):
    data += padding * (-len(data) % 4)
    return struct.pack("<I", len(data)) + kind + data


def data_uri(data):
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def in_view(length, **buffer):
    return {
        "images": [{"bufferView": 0, "mimeType": "image/png"}],
        "bufferViews": [{"buffer": 0, "byteOffset": 4, "byteLength": length}],
        "buffers": [{"byteLength": length + 4} | buffer],
    }


def layout(material):
    return [(entry.name, entry.count, entry.srgb) for entry in material.maps]


@pytest.mark.parametrize(
    ("occlusion", "maps", "texels"),
    [
        (SECOND, [("orm", 3, False)], [RGB]),
        (FIRST, [("metallic_roughness", 3, False), ("occlusion", 1, False)], [RGB, RGBA[..., :1]]),
    ],
)
def test_the_core_textures(gltf, occlusion, maps, texels):
    source = {
        "emissiveTexture": SECOND,
        "occlusionTexture": occlusion,
        "normalTexture": FIRST,
        "pbrMetallicRoughness": {"metallicRoughnessTexture": SECOND, "baseColorTexture": FIRST},
    }
    material = load_material(gltf(source))
    assert layout(material) == [
        ("color", 3, True),
        ("normal", 3, False),
        *maps,
        ("emissive", 3, True),
    ]
    assert_array_equal(material.texels, np.dstack([RGBA[..., :3], RGBA[..., :3], *texels, RGB]))
    assert (material.alpha_channel, material.notes) == (None, ())


@pytest.mark.parametrize("mode", ["MASK", "BLEND"])
def test_the_colours_alpha_is_the_mask(gltf, mode):
    material = load_material(gltf(COLORED | {"alphaMode": mode}))
    assert_array_equal(material.texels, RGBA)
    assert material.alpha_channel == 3
    opaque = gltf(COLORED | {"alphaMode": mode}, textures=[{"source": 1}])
    assert load_material(opaque).alpha_channel is None


@pytest.mark.parametrize(
    ("extension", "texture", "channels", "maps"),
    [
        ("clearcoat", "clearcoatRoughness", [1], [("clearcoat_roughness", 1, False)]),
        ("sheen", "sheenColor", [0, 1, 2], [("sheen_color", 3, True)]),
        ("sheen", "sheenRoughness", [3], [("sheen_roughness", 1, False)]),
        ("specular", "specular", [3], [("specular", 1, False)]),
        ("transmission", "transmission", [0], [("transmission", 1, False)]),
        ("volume", "thickness", [1], [("thickness", 1, False)]),
        ("pbrSpecularGlossiness", "diffuse", [0, 1, 2], [("color", 3, True)]),
        (
            "pbrSpecularGlossiness",
            "specularGlossiness",
            [3, 0, 1, 2],
            [("glossiness", 1, False), ("specular_color", 3, True)],
        ),
    ],
)
def test_extensions(gltf, extension, texture, channels, maps):
    source = {"extensions": {f"KHR_materials_{extension}": {f"{texture}Texture": FIRST}}}
    material = load_material(gltf(source))
    assert layout(material) == maps
    assert_array_equal(material.texels, RGBA[..., channels])


def test_other_coordinates_and_unknown_textures_are_noted(gltf):
    moved = SECOND | {"extensions": {"KHR_texture_transform": {"texCoord": 1}}}
    source = {"normalTexture": moved, "extensions": {"ACME_fur": {"furTexture": FIRST}}}
    assert load_material(gltf(COLORED | source)).notes == (
        'skipped "furTexture": not a known texture',
        "the maps use different texCoord sets: 1 for normalTexture; 0 for baseColorTexture",
    )


def test_every_place_for_an_image(gltf, png, tmp_path):
    buffer = b"mesh" + png + b"more"
    (tmp_path / "a.bin").write_bytes(buffer)
    Image.fromarray(RGBA).save(tmp_path / "a.webp", lossless=True, exact=True)
    webp = [{"extensions": {"EXT_texture_webp": {"source": 0}}}]
    for root in (
        {"images": [{"uri": data_uri(png)}]},
        in_view(len(png), uri="a.bin"),
        in_view(len(png), uri=data_uri(buffer)),
        in_view(len(png)) | {"binary": buffer},
        {"textures": webp, "images": [{"uri": data_uri((tmp_path / "a.webp").read_bytes())}]},
    ):
        material = load_material(gltf(COLORED | {"alphaMode": "MASK"}, **root))
        assert_array_equal(material.texels, RGBA, strict=True)


def test_an_embedded_grey_jpeg_is_colour(gltf, tmp_path):
    jpeg = write(tmp_path, {"a.jpg": GREY}) / "a.jpg"
    material = load_material(gltf(COLORED, images=[{"uri": data_uri(jpeg.read_bytes())}]))
    assert_array_equal(material.texels, np.dstack([Image.open(jpeg)] * 3))


def test_keys_are_safe_file_names(gltf):
    keys = {
        "a/b": "a_b_3",
        "a_b": "a_b",
        "A_B_2": "A_B_2",
        "..\\..\\up": "_.._up",
        "..": "unnamed",
        "nul.x": "_nul.x",
        "C:\n\udc80. ": "C___",
        "": "material7",
        "ž" * 200: "ž" * 48,
        "\u00e9": "\u00e9",
        "E\u0301": "E\u0301_2",
    }
    path = gltf(*(COLORED | {"name": name} for name in keys), {"name": "untextured"})
    assert list(load_materials(path)) == list(keys.values())


def test_a_material_is_chosen_by_key_or_name(gltf):
    twin = COLORED | {"name": "x?"}
    path = gltf(twin, twin, {"name": "a/b", "normalTexture": SECOND}, {"normalTexture": 7})
    for name in ("a/b", "a_b"):
        assert_array_equal(load_material(path, name).texels, RGB)
    with pytest.raises(ValueError, match=r"2 materials named 'x\?': choose one of x_, x__2 with"):
        load_material(path, "x?")
    with pytest.raises(ValueError, match=r"material3.*normalTexture must be an object, got 7"):
        load_material(path, "material3")


@pytest.mark.parametrize(
    ("root", "cause"),
    [
        ({"textures": []}, r"no textures\[0\]"),
        ({"textures": [{"source": 2}]}, r"no images\[2\]"),
        ({"textures": [{"source": -1}]}, "source must be a whole number"),
        ({"textures": [None]}, r"textures\[0\] must be an object"),
        ({"textures": [{"extensions": {"KHR_texture_basisu": {}}}]}, "needs .*basisu"),
        ({"images": [{}]}, "neither a uri nor a bufferView"),
        ({"images": [{"uri": "absent.png"}]}, 'no "absent.png"'),
        ({"images": [{"uri": "."}]}, "not a regular file"),
        ({"images": [{"uri": "https://host.invalid/a.png"}]}, "host.invalid/a.png.* is fetched"),
        ({"images": [{"uri": "%5C%5Chost.invalid/a.png"}]}, "nothing is fetched"),
        ({"images": [{"uri": "data:image/png;base64,A"}]}, "URI is damaged"),
        ({"images": [{"uri": data_uri(b"junk"), "name": "bark"}]}, "cannot read bark: "),
        (in_view(8), "neither a uri nor a binary chunk"),
        (in_view(2**50, uri="b.png"), r"ends at byte \d+, but buffers\[0\] has"),
        (in_view(2**31) | {"binary": b"mesh"}, r"buffers\[0\] has 4"),
    ],
)
def test_errors_name_the_material_and_the_texture(gltf, root, cause):
    materials = load_materials(gltf(COLORED | {"name": "oak"}, **root))
    with pytest.raises(ValueError, match=f'material "oak" of .*: baseColorTexture: .*{cause}'):
        materials["oak"]


def test_files_without_a_usable_material(gltf):
    with pytest.raises(ValueError, match="no material with a texture"):
        load_materials(gltf({"name": "bare"}))
    with pytest.raises(ValueError, match="only version 2"):
        load_materials(gltf(COLORED, asset={"version": "1.0"}))


def test_a_glb_cut_anywhere_is_refused(gltf, png):
    path = gltf(COLORED, binary=b"mesh" + png, **in_view(len(png)))
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"a\.GLB: .*(header|cut short)"):
            load_material(path)
    path.write_bytes(whole[:12] + b"\xff" * 4 + whole[16:])
    with pytest.raises(ValueError, match="JSON chunk is damaged"):
        load_material(path)

"""The materials of a glTF 2.0 file: which channels of which image each texture stands for."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightkiln.textures import naming
from lightkiln.textures.documents import blaming, shown
from lightkiln.textures.gltf_file import GltfFile, Json, member, whole
from lightkiln.textures.layers import Layer, Offer, stack
from lightkiln.textures.material import Material
from lightkiln.textures.reader import Reader


class _Slot(NamedTuple):
    name: str
    letters: str
    srgb: bool = False


# No two of the core and the KHR_materials_* extensions share a property's name.
_SLOTS = {
    "baseColorTexture": [_Slot("color", "RGB", srgb=True)],
    "normalTexture": [_Slot("normal", "RGB")],
    "metallicRoughnessTexture": [_Slot("metallic_roughness", "RGB")],
    "occlusionTexture": [_Slot("occlusion", "R")],
    "emissiveTexture": [_Slot("emissive", "RGB", srgb=True)],
    "anisotropyTexture": [_Slot("anisotropy", "RGB")],
    "clearcoatTexture": [_Slot("clearcoat", "R")],
    "clearcoatNormalTexture": [_Slot("clearcoat_normal", "RGB")],
    "clearcoatRoughnessTexture": [_Slot("clearcoat_roughness", "G")],
    "diffuseTexture": [_Slot("diffuse_color", "RGB", srgb=True)],
    "diffuseTransmissionTexture": [_Slot("diffuse_transmission", "A")],
    "diffuseTransmissionColorTexture": [_Slot("diffuse_transmission_color", "RGB", srgb=True)],
    "iridescenceTexture": [_Slot("iridescence", "R")],
    "iridescenceThicknessTexture": [_Slot("iridescence_thickness", "G")],
    "sheenColorTexture": [_Slot("sheen_color", "RGB", srgb=True)],
    "sheenRoughnessTexture": [_Slot("sheen_roughness", "A")],
    "specularTexture": [_Slot("specular", "A")],
    "specularColorTexture": [_Slot("specular_color", "RGB", srgb=True)],
    "specularGlossinessTexture": [
        _Slot("specular_color", "RGB", srgb=True),
        _Slot("glossiness", "A"),
    ],
    "thicknessTexture": [_Slot("thickness", "G")],
    "transmissionTexture": [_Slot("transmission", "R")],
}


def open_gltf(path: Path) -> list[Offer]:
    file = GltfFile(path)
    with blaming(f"cannot load {path}"):
        materials = member(file.root, "materials", list[Any]())

    def load(index: int, name: str, reader: Reader) -> Material:
        with blaming(f"cannot load material {shown(name)} of {path}"):
            return stack(_layers(file, file.element("materials", index), reader), reader, "it")

    offers: list[Offer] = []
    for index, material in enumerate(materials):
        if _may_have_textures(file, index):
            given = material.get("name") if isinstance(material, dict) else None
            name = given if isinstance(given, str) and given else f"material{index}"
            offers.append((name, partial(load, index, name)))
    if not offers:
        raise ValueError(f"cannot load {path}: it has no material with a texture")
    return offers


def _may_have_textures(file: GltfFile, index: int) -> bool:
    try:
        return any(known for _, _, known in _references(file.element("materials", index)))
    except ValueError:
        return True  # Loading it tells what is wrong, and the others stay within reach.


def _references(material: Json) -> Iterator[tuple[str, Json, bool]]:
    """Each texture's property, its value, and whether its meaning is known."""
    extensions = member(material, "extensions", Json())
    owners = [(material, True), (member(material, "pbrMetallicRoughness", Json()), True)]
    owners += [
        (extension, name.startswith("KHR_materials_"))
        for name, extension in extensions.items()
        if isinstance(extension, dict)
    ]
    for owner, is_standard in owners:
        for key in owner:
            if is_standard and key in _SLOTS:
                yield key, member(owner, key, Json()), True
            elif key.lower().endswith("texture"):
                yield key, {}, False


def _layers(file: GltfFile, material: Json, reader: Reader) -> list[Layer]:
    alpha_mode = member(material, "alphaMode", "OPAQUE")
    if alpha_mode not in ("OPAQUE", "MASK", "BLEND"):
        raise ValueError(f"alphaMode must be OPAQUE, MASK or BLEND, got {shown(alpha_mode)}")
    uses = _uses(file, material, reader)
    images = {}
    layers = []
    for name in sorted(uses, key=naming.channel_order):
        key, slot, index = uses[name]
        if index not in images:
            with blaming(key):
                images[index] = file.read_image(index, reader)
        is_masked = name == "color" and alpha_mode != "OPAQUE" and images[index].is_transparent
        image = reader.select(images[index], "RGBA" if is_masked else slot.letters)
        layers.append(Layer(name, image, slot.srgb, mask=3 if is_masked else None))
    return layers


def _uses(file: GltfFile, material: Json, reader: Reader) -> dict[str, tuple[str, _Slot, int]]:
    """The property, slot and image of each map, by name."""
    uses: dict[str, tuple[str, _Slot, int]] = {}
    coordinate_sets: dict[int, list[str]] = {}
    for key, reference, known in _references(material):
        if not known:
            reader.notes.append(f"skipped {shown(key)}: not a known texture")
            continue
        with blaming(key):
            image = file.image_of_texture(whole(reference, "index"))
            extensions = member(reference, "extensions", Json())
            transform = member(extensions, "KHR_texture_transform", Json())
            coordinate_sets.setdefault(whole(reference | transform, "texCoord", 0), []).append(key)
        uses |= {slot.name: (key, slot, image) for slot in _SLOTS[key]}
    if len(coordinate_sets) > 1:
        sets = (f"{number} for {', '.join(keys)}" for number, keys in coordinate_sets.items())
        reader.notes.append(f"the maps use different texCoord sets: {'; '.join(sets)}")

    def share_an_image(*names: str) -> bool:
        if not all(name in uses for name in names):
            return False
        first, second = (file.element("images", uses[name][2]) for name in names)
        return all(first.get(key) == second.get(key) for key in ("uri", "bufferView"))

    if share_an_image("occlusion", "metallic_roughness"):
        del uses["occlusion"]
        uses["orm"] = uses.pop("metallic_roughness")
    if "diffuse_color" in uses and (
        "color" not in uses or share_an_image("color", "diffuse_color")
    ):
        uses["color"] = uses.pop("diffuse_color")
    return uses

"""A .gltf or .glb file: its JSON, and the bytes of its images."""

import base64
import re
import struct
import tempfile
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, unquote_to_bytes

from lightkiln.files import check_regular
from lightkiln.textures.documents import blaming, is_whole, locate, parse_json, shown
from lightkiln.textures.plain_names import plain_name
from lightkiln.textures.reader import Image, Reader

# Magic, version and length of the file, then length and type of the first chunk.
_GLB_HEADER = struct.Struct("<4sIII4s")
_CHUNK_HEADER = struct.Struct("<I4s")
# A scheme, or a host as in "//server/share".
_NOT_LOCAL = re.compile(r"[a-z][a-z0-9+.-]*:|[/\\]{2}", re.IGNORECASE)
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}

Json = dict[str, Any]
_Member = TypeVar("_Member")


def member(parent: Json, key: str, default: _Member) -> _Member:
    """An optional object, list or string, which must be of the kind that `default` is."""
    value = parent.get(key, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"{key} must be {_KINDS[type(default)]}, got {shown(value)}")
    return value


def whole(parent: Json, key: str, default: int | None = None) -> int:
    value: Any = parent.get(key, default)
    if not is_whole(value, 0, 2**53):
        got = f"got {shown(value)}" if key in parent else "but is missing"
        raise ValueError(f"{key} must be a whole number that is not negative, {got}")
    return int(value)


class GltfFile:
    """Holds only the JSON; a buffer is read where and when an image needs it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._binary: range | None = None  # where a .glb's own buffer lies in it
        with path.open("rb") as file:
            head = file.read(_GLB_HEADER.size)
        with blaming(f"cannot load {path}"):
            is_binary = head.startswith(b"glTF") or path.suffix.lower() == ".glb"
            self.root = parse_json(self._open_chunks(head) if is_binary else path.read_bytes())
            version = member(self.root, "asset", Json()).get("version", "2.0")
            if str(version).partition(".")[0] != "2":
                raise ValueError(f"it is glTF {shown(version)}, and only version 2 is read")

    def element(self, array: str, index: int) -> Json:
        elements = member(self.root, array, list[Any]())
        if index >= len(elements):
            raise ValueError(f"there is no {array}[{index}]: the file has {len(elements)}")
        place = f"{array}[{index}]"
        return member({place: elements[index]}, place, Json())

    def image_of_texture(self, index: int) -> int:
        texture = self.element("textures", index)
        with blaming(f"textures[{index}]"):
            extensions = member(texture, "extensions", Json())
            webp = member(extensions, "EXT_texture_webp", Json())
            if "source" not in texture | webp and extensions:
                raise ValueError(f"its image needs {shown(list(extensions))}, which is not read")
            return whole(texture | webp, "source")

    def read_image(self, index: int, reader: Reader) -> Image:
        image = self.element("images", index)
        with blaming(f"images[{index}]"):
            stored = self._resolve(image) if "uri" in image else self._view(image)
            if isinstance(stored, Path):
                return reader.read(stored)
            source = plain_name(member(image, "name", "") or f"image {index}")
            # OpenImageIO's Python module reads only files. It finds the format by the contents.
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"image{index}")
                path.write_bytes(stored)
                try:
                    return reader.read(path, source)
                except ValueError as error:
                    raise ValueError(str(error).replace(str(path), source)) from None

    def _open_chunks(self, head: bytes) -> bytes:
        """Find the binary chunk, and return the JSON one."""
        if len(head) < _GLB_HEADER.size or not head.startswith(b"glTF"):
            raise ValueError("it does not start with the header of a .glb file")
        _, version, length, json_length, kind = _GLB_HEADER.unpack(head)
        if version != 2:
            raise ValueError(f"it is glTF {version}, and only version 2 is read")
        if length > (size := self._path.stat().st_size):
            raise ValueError(f"it is cut short: {size} of {length} bytes")
        json_end = _GLB_HEADER.size + json_length
        if kind != b"JSON" or json_end > length:
            raise ValueError("its JSON chunk is damaged")
        if (start := json_end + _CHUNK_HEADER.size) <= length:
            binary_length, kind = _CHUNK_HEADER.unpack(_read(self._path, range(json_end, start)))
            if kind == b"BIN\0":
                self._binary = range(start, min(start + binary_length, length))
        # Some writers pad with zeros in place of spaces.
        return _read(self._path, range(_GLB_HEADER.size, json_end)).rstrip(b"\0")

    def _resolve(self, owner: Json) -> Path | bytes:
        uri = member(owner, "uri", "")
        if uri[:5].lower() == "data:":
            header, _, payload = uri.partition(",")
            data = unquote_to_bytes(payload)
            with blaming("its data: URI is damaged"):
                return base64.b64decode(data) if header.lower().endswith(";base64") else data
        if _NOT_LOCAL.match(unquote(uri)):
            raise ValueError(
                f"{shown(uri, 300)} is not a relative path, and nothing is fetched: "
                "put the file beside this one and refer to it by name"
            )
        path = locate(self._path.parent, unquote(uri))
        check_regular(path)
        return path

    def _view(self, image: Json) -> bytes:
        if "bufferView" not in image:
            raise ValueError("it has neither a uri nor a bufferView")
        view_index = whole(image, "bufferView")
        view = self.element("bufferViews", view_index)
        with blaming(f"bufferViews[{view_index}]"):
            start, index = whole(view, "byteOffset", 0), whole(view, "buffer")
            end = start + whole(view, "byteLength")
            buffer = self.element("buffers", index)
            if "uri" in buffer:
                stored = self._resolve(buffer)
                extent = range(stored.stat().st_size if isinstance(stored, Path) else len(stored))
            elif index == 0 and self._binary is not None:
                stored, extent = self._path, self._binary
            else:
                raise ValueError(f"buffers[{index}] has neither a uri nor a binary chunk")
            if end > len(extent):
                raise ValueError(f"it ends at byte {end}, but buffers[{index}] has {len(extent)}")
            return (
                _read(stored, extent[start:end]) if isinstance(stored, Path) else stored[start:end]
            )


def _read(path: Path, span: range) -> bytes:
    with path.open("rb") as file:
        file.seek(span.start)
        return file.read(len(span))

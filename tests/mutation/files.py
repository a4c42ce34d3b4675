"""Changes that follow a file's structure, and mend its checksums so that they get past them."""

import io
import json
import os
import struct
import zipfile
import zlib
from contextlib import suppress

import numpy as np
import safetensors.numpy
from numpy.lib import format as npy

from mutation.values import change_array, change_bytes, change_json, change_text

IMAGE_SIZE = (24, 16)  # of every sample, so that its place in any header can be found
_FOREIGN_TYPES = ("BF16", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F4", "BOOL", "I16", "I32", "C64")


def mutate(folder, random):
    """Change one file of a folder. Each suffix is as likely as any other."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    suffix = random.choice(sorted({file.suffix for file in files}))
    file = random.choice([file for file in files if file.suffix == suffix])
    data, draw = file.read_bytes(), random.random()
    if draw < 0.04:
        file.unlink()
        stand_ins = [os.mkfifo, os.mkdir, lambda path: os.symlink(path.name, path), lambda _: None]
        random.choice(stand_ins)(file)
    else:
        file.write_bytes((change_bytes if draw < 0.25 else _changer(data, suffix))(data, random))
    return file


def _changer(data, suffix):
    if is_container(data):
        return _change_container
    by_start = {
        b"PK": _change_zip,
        b"\x93NUMPY": _change_npy,
        b"glTF": _change_glb,
        b"\x89PNG": _change_png,
        b"ply": _change_ply,
        b"{": _change_document,
    }
    by_suffix = {".txt": change_text, ".bin": change_bytes}
    found = (change for start, change in by_start.items() if data.startswith(start))
    return next(found, by_suffix.get(suffix, _change_image))


def is_container(data):
    return data[8:9] == b"{" and b'"lightkiln"' in data


def opened(data):
    """The header and tensors of one of our own files."""
    index, _ = _index(data)
    tensors = dict(sorted(safetensors.numpy.load(data).items()))
    del tensors["crc32"]
    return json.loads(index["__metadata__"]["lightkiln"]), tensors


def sealed(header, tensors):
    text = json.dumps(header)
    tensors = {name: np.array(tensors[name], order="C") for name in sorted(tensors)}
    checksum = zlib.crc32(b"".join([text.encode(), *(each.tobytes() for each in tensors.values())]))
    return safetensors.numpy.save(tensors | {"crc32": np.uint32([checksum])}, {"lightkiln": text})


def _index(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def _change_container(data, random):
    (header, tensors), draw = opened(data), random.random()
    name = random.choice(list(tensors))
    if draw < 0.08:
        index, body = _index(data)
        if draw < 0.04:
            index[name]["dtype"] = random.choice(_FOREIGN_TYPES)
        else:
            index = change_json(index, random)
        text = json.dumps(index).encode()
        return struct.pack("<Q", len(text)) + text + body
    if draw < 0.55:
        header = change_json(header, random)
    elif draw < 0.6:
        tensors[random.choice(["other", *tensors])] = tensors.pop(name)
    elif draw < 0.85 and (streams := _streams(tensors[name].tobytes())):
        before = [len(stream) for stream in streams]
        at = random.randrange(len(streams))
        streams[at] = _change_stream(streams[at], random)
        tensors[name] = np.frombuffer(b"".join(streams), np.uint8)
        for other, lengths in tensors.items():
            if lengths.tolist() == before:
                tensors[other] = np.array([len(stream) for stream in streams], lengths.dtype)
    else:
        tensors[name] = change_array(tensors[name], random)
    return sealed(header, tensors)


def _streams(data):
    """The zlib streams that lie end to end from its start."""
    streams = []
    with suppress(zlib.error):
        while data:
            (inflater := zlib.decompressobj()).decompress(data)
            streams.append(data[: len(data) - len(inflater.unused_data)])
            data = inflater.unused_data
    return streams


def _change_stream(stream, random):
    held, draw = zlib.decompress(stream), random.random()
    if draw < 0.3:
        return zlib.compress(random.choice([b"\0", b"\xff"]) * random.choice([len(held), 2**20]))
    return zlib.compress(change_bytes(held, random))


def _change_npy(data, random):
    array, file = np.load(io.BytesIO(data)), io.BytesIO()
    if random.random() < 0.6:
        np.save(file, change_array(array, random))
        return file.getvalue()
    fields = npy.header_data_from_array_1_0(array) | {"shape": list(array.shape)}
    fields = change_json(fields, random)
    if isinstance(fields, dict) and isinstance(fields.get("shape"), list):
        fields["shape"] = tuple(fields["shape"])
    text = ascii(fields).encode()[:60_000] + b"\n"
    return npy.magic(1, 0) + struct.pack("<H", len(text)) + text + array.tobytes()


def _change_zip(data, random):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        chosen = random.choice(old.infolist())
        for member in old.infolist():
            held = old.read(member)
            if member is not chosen:
                new.writestr(member, held)
            elif random.random() < 0.9:
                change = change_bytes if random.random() < 0.2 else _change_npy
                new.writestr(member, change(held, random))
    return file.getvalue()


def _change_document(data, random):
    if random.random() < 0.03:  # values nested about as deeply as a parser takes them
        depth = random.choice([300, 980, 1400, 100_000])
        start, _, rest = data.partition(b":")
        return start + b":" + b"[" * depth + b"]" * depth + b',"x":' + rest
    return json.dumps(change_json(json.loads(data), random)).encode()


def glb(document, binary):
    chunks = struct.pack("<I4s", len(document), b"JSON") + document
    chunks += struct.pack("<I4s", len(binary), b"BIN\0") + binary
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def _change_glb(data, random):
    end = 20 + int.from_bytes(data[12:16], "little")
    document, binary = data[20:end], data[end + 8 :]
    if random.random() < 0.8:
        return glb(_change_document(document, random), binary)
    return glb(document, change_bytes(binary, random))


def _change_ply(data, random):
    header, mark, body = data.partition(b"end_header\n")
    if random.random() < 0.5:
        return change_text(header, random) + mark + body
    return header + mark + (change_text if b"ascii" in header else change_bytes)(body, random)


def png(chunks):
    """From each chunk's type and data, joined."""
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def _change_png(data, random):
    chunks, at = [], 8
    while at < len(data):
        length = int.from_bytes(data[at : at + 4])
        chunks.append(data[at + 4 : at + 8 + length])
        at += 12 + length
    at = random.choice([0, random.randrange(len(chunks))])
    kind, held = chunks[at][:4], chunks[at][4:]
    change = {b"IHDR": _change_image, b"IDAT": _change_stream}.get(kind, change_bytes)
    chunks[at] = kind + change(held, random)
    return png(chunks)


def _change_image(data, random):
    """Wherever the width and the height seem to be, in any encoding, larger ones are claimed."""
    changed = data
    if random.random() < 0.4:
        claim = random.choice([1, 25, 3000, 16383, 16384, 16384, 65535])
        for side in IMAGE_SIZE:
            for code, less in ((">H", 0), ("<H", 0), ("<i", 1)):
                old, new = (struct.pack(code, value - less) for value in (side, claim))
                if old in changed and random.random() < 0.8:
                    changed = changed.replace(old, new, random.choice([1, 1, 2]))
                    break
            changed = changed.replace(b"%d" % side, b"%d" % claim, 1)
    return change_bytes(data, random) if changed == data else changed

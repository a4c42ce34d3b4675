"""What manifests and glTF files share: JSON that refers to other files."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightkiln.textures.plain_names import folded


class JsonObject(dict[str, Any]):
    """Remembers repeated keys, so that a reader can say which object has them."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]


def parse_json(data: bytes) -> JsonObject:
    try:
        root = json.loads(data, object_pairs_hook=JsonObject)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(root, JsonObject):
        raise ValueError(f"it must hold a JSON object, got {shown(root)}")
    return root


def is_whole(value: Any, least: int, most: int) -> bool:
    """JSON does not tell 2 from 2.0, and Python does not tell 1 from true."""
    return type(value) in (int, float) and least <= value <= most and value % 1 == 0


def shown(value: Any, limit: int = 120) -> str:
    """A JSON value for a one-line message."""
    text = json.dumps(value, ensure_ascii=False)
    text = text if text.isprintable() else json.dumps(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Put `place` before any error. A reference to an unreadable file is a bad value too."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{place}: {error}") from None


def locate(folder: Path, reference: str) -> Path:
    """Follow a path as Windows or macOS would: with either separator, and in any letter case."""
    path = folder
    for part in Path(reference.replace("\\", "/")).parts:
        if (path / part).exists():
            path /= part
            continue
        entries = sorted(path.iterdir()) if path.is_dir() else []
        matches = [entry for entry in entries if folded(entry.name) == folded(part)]
        if not matches:
            raise ValueError(f"there is no {shown(part)} in {path}")
        if len(matches) > 1:
            raise ValueError(f"{shown(part)} could be {' or '.join(map(str, matches))}")
        path = matches[0]
    return path

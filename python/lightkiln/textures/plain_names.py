"""Names found inside a file, made fit for the names of output files on any system."""

import re
import unicodedata
from collections.abc import Sequence

# Leaves most of a file name's 255 bytes, and of a Windows path's 260 letters, to the rest.
_MAX_BYTES = 96
_RESERVED = re.compile(r'[/\\:*?"<>|]')
# Windows opens a device for these, whatever suffix follows.
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


def plain_name(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else "_" for letter in name)
    short = _RESERVED.sub("_", printable).encode()[:_MAX_BYTES].decode(errors="ignore")
    plain = short.strip(". ") or "unnamed"
    return f"_{plain}" if _DEVICE.match(plain) else plain


def distinct_plain_names(names: Sequence[str]) -> list[str]:
    """A plain name for each, told apart by "_2", "_3", ... where a file system would not."""
    return distinct_names([plain_name(name) for name in names], names)


def distinct_names(wanted: Sequence[str], originals: Sequence[str] = ()) -> list[str]:
    """`wanted`, with repeats numbered. One that equals its original has first claim to it."""
    claims = sorted(range(len(wanted)), key=lambda i: bool(originals) and wanted[i] != originals[i])
    owners = {folded(wanted[index]): index for index in reversed(claims)}
    names = list(wanted)
    last_number: dict[str, int] = {}
    for index, name in enumerate(wanted):
        while owners.setdefault(folded(names[index]), index) != index:
            last_number[name] = last_number.get(name, 1) + 1
            names[index] = f"{name}_{last_number[name]}"
    return names


def folded(name: str) -> str:
    """Equal for names that differ only in letter case or in how accents are encoded."""
    # Windows compares upper case, which joins letters that folding alone keeps apart.
    return unicodedata.normalize("NFD", name.upper().casefold())

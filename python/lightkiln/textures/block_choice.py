"""Which DDS format each map gets."""

from collections.abc import Mapping, Sequence

from lightkiln.textures import dds, tones
from lightkiln.textures.material import Map
from lightkiln.textures.tones import Picture

# BC3 holds whatever BC2 does, at the same size, and the encoder has no BC2.
_NAMES = {f"BC{n}": f"BC{n}" for n in (1, 3, 4, 5, 7)} | {
    "BC2": "BC3",
    "BC6": "BC6H",
    "BC6H": "BC6H",
}


def choose_formats(
    maps: Sequence[Map],
    chains: Sequence[Sequence[Picture]],
    block_formats: str | Mapping[str, str] | None,
) -> tuple[list[str], list[str]]:
    """A key of `dds.FORMATS` for each map, given its levels, and notices for the user."""
    by_name = block_formats if isinstance(block_formats, Mapping) else {}
    for_all = None if isinstance(block_formats, Mapping) else block_formats
    for given in by_name.values() if for_all is None else [for_all]:
        if not isinstance(given, str) or given.upper() not in _NAMES:
            raise ValueError(f"save_maps: a block format is one of BC1 to BC7, got {given!r}")
    names = [entry.name for entry in maps]
    if unknown := [name for name in by_name if name not in names]:
        raise ValueError(
            f"save_maps: block_formats names {unknown[0]!r}; the maps are {', '.join(names)}"
        )

    formats, notices = [], []
    for entry, chain in zip(maps, chains, strict=True):
        # (format, whether it was asked of this map in particular), the strongest first
        wishes = [(by_name.get(entry.name), True), (for_all, False), (entry.bc_format, True)]
        chosen, refusals = _default(entry, chain), []
        for asked, is_particular in wishes:
            if not asked:
                continue
            name = _NAMES.get(asked.upper(), "")
            obstacle = _obstacle(name, entry, chain, is_particular) if name else "it is unknown"
            if obstacle is None:
                chosen = name
                refusals += ["the encoder has no BC2"] if asked.upper() == "BC2" else []
                break
            refusals.append(f"{asked} cannot hold it, as {obstacle}")
            if entry.name in by_name:
                raise ValueError(f"save_maps: cannot save {entry.name!r}: {refusals[0]}")
        if dds.FORMATS[chosen].block == 1 and not refusals:
            refusals.append(f"BC6H cannot hold it, as {_obstacle('BC6H', entry, chain)}")
        if refusals:
            notices.append(f"saved {entry.name!r} as {chosen}: {'; '.join(refusals)}")
        formats.append(chosen)
    return formats, notices


def _default(entry: Map, chain: Sequence[Picture]) -> str:
    if all(map(tones.is_within, chain)):
        # BC4 and BC5 have no sRGB variants, and eight linear bits band in the dark.
        return "BC7" if entry.srgb or entry.count > 2 else ("BC4", "BC5")[entry.count - 1]
    if not _obstacle("BC6H", entry, chain):
        return "BC6H"
    return {1: "R16F", 2: "RG16F"}.get(entry.count, "RGBA16F")


def _obstacle(
    name: str, entry: Map, chain: Sequence[Picture], is_particular: bool = False
) -> str | None:
    """Why a block format cannot hold a map, or None if it can."""
    channels = dds.FORMATS[name].channels
    # Shaders rebuild a normal's Z. To ask BC5 of one map says that it is a normal, by any name.
    is_normal = entry.count == 3 and not entry.srgb
    is_normal &= is_particular or "normal" in entry.name.lower()
    if channels == 3 and has_alpha(entry):
        return "its alpha would be lost"
    if entry.count > channels and not (name == "BC5" and is_normal):
        return f"it has {entry.count} channels"
    if name == "BC6H":
        is_unsigned = all(tones.is_within(level, float("inf")) for level in chain)
        return None if is_unsigned else "it has negative or NaN values"
    return None if all(map(tones.is_within, chain)) else "it has values outside [0, 1]"


def has_alpha(entry: Map) -> bool:
    """Two sRGB channels are grey and alpha; two linear ones are data, such as X and Y."""
    return entry.count == 4 or (entry.count == 2 and entry.srgb)

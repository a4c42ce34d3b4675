"""Options and frames as the JSON values that file headers hold."""

from collections.abc import Collection
from dataclasses import asdict, fields
from typing import Any

from lightkiln.voxels.options import Frame, Options


def frame_to_json(frame: Frame | None) -> dict[str, Any] | None:
    return None if frame is None else {"origin": frame.origin, "axes": frame.axes}


def frame_from_json(value: dict[str, Any] | None) -> Frame | None:
    return None if value is None else Frame(**value)


def options_to_json(options: Options) -> dict[str, Any]:
    return asdict(options) | {"ndc_frame": frame_to_json(options.ndc_frame)}


def options_from_json(value: dict[str, Any]) -> Options:
    """An option that is absent has its default, and one that is unknown is a ValueError."""
    known = {**value}
    refuse_unknown(known, [field.name for field in fields(Options)])
    known["ndc_frame"] = frame_from_json(known.get("ndc_frame"))
    return Options(**known)


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    """What a later release adds may change the picture, so it is not passed over."""
    if unknown := set(names) - set(known):
        raise ValueError(
            f"it holds {', '.join(sorted(unknown))}, which this lightkiln does not read; "
            "upgrade lightkiln"
        )

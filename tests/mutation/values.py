"""Random changes to JSON values, arrays, text and bytes. `random` is a `random.Random`."""

import copy
import math
import re

import numpy as np

_INTEGERS = [0, 1, 2, 3, -1, 64, 255, 1024, 1290, 8192, 16384, 16385, 65535, 10**6, 10**8]
_INTEGERS += [2**24, 2**28, 2**31 - 1, 2**31, 2**32 - 1, 2**53, 2**63, 2**64, -(2**63), 10**400]
_FLOATS = [0.01, 0.5, 2.0, -0.0, 1e-7, 1e-30, 1e-45, 5e-324, 1e12, 1e30, -1e30, 3e38, 1e308]
_FLOATS += [math.inf, -math.inf, math.nan]
_TEXTS = ["", " ", ".", "..", "a/b", "\0", "\ud800", "ž\n", "x" * 5000, "<UDIM>", "data:,", "1"]
_TEXTS += ["float64", "object", "(9,)u1", "RGBA", "%", "{0}"]
_OTHERS = [None, True, False, [], {}, [[]], [None], {"": 0}]
_DTYPES = "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8".split()  # noqa: SIM905
_NUMBER = re.compile(rb"-?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?")


def near(number, random):
    """One in place of `number`, and more often than not of its type."""
    if random.random() < 0.3:
        return random.choice([number + 1, number - 1, -number, number * 2, number * 1000])
    pool = _INTEGERS if isinstance(number, int) else _FLOATS
    return random.choice(pool if random.random() < 0.7 else _INTEGERS + _FLOATS)


def change_json(root, random):
    """One value, at any depth, is replaced, removed, repeated or wrapped."""
    holder = [copy.deepcopy(root)]
    parent, key = holder, 0
    # A walk, rather than a draw among all values, or long lists would take most changes.
    while isinstance(parent[key], dict | list) and parent[key]:
        if random.random() < (0.01 if parent is holder else 0.15):
            break
        parent = parent[key]
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    value, draw = parent[key], random.random()
    if draw < 0.1 and parent is not holder:
        del parent[key]
    elif draw < 0.15 and isinstance(parent, dict):
        parent[random.choice(_TEXTS)] = value
    elif draw < 0.2:
        parent[key] = value * random.choice([2, 40]) if isinstance(value, list) else [value]
    elif draw < 0.35:
        parent[key] = random.choice(_OTHERS + _TEXTS + _INTEGERS + _FLOATS)
    elif type(value) in (int, float):
        parent[key] = new = near(value, random)
        if random.random() < 0.3:  # all the sides of a size at once
            for other in list(parent) if isinstance(parent, dict) else range(len(parent)):
                if type(parent[other]) is type(value) and random.random() < 0.8:
                    parent[other] = new
    else:
        parent[key] = random.choice(_TEXTS if isinstance(value, str) else _OTHERS)
    return holder[0]


def change_array(array, random):
    """Its type, its shape, or some or all of its values."""
    draw = random.random()
    with np.errstate(all="ignore"):
        if draw < 0.2:
            return array.real.astype(random.choice(_DTYPES))
        if draw < 0.45 or not array.size:
            shape = list(array.shape) or [1]
            axis = random.randrange(len(shape))
            shape[axis] = random.choice([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1])
            shapes = [shape, shape, (), (array.size,), (1, *array.shape), array.shape[::-1]]
            return np.resize(array, random.choice(shapes))
        values = array.copy().reshape(-1)
        if array.dtype.kind == "f":
            new = random.choice([*_FLOATS, 0, -1, np.finfo(array.dtype).max])
        else:
            new = random.choice([value for value in _INTEGERS if abs(value) < 2**63])
        where = slice(None) if random.random() < 0.3 else random.randrange(values.size)
        values[where] = np.array(new).astype(array.dtype)
        return values.reshape(array.shape)


def change_text(data, random):
    """A number, or a line."""
    numbers, lines = list(_NUMBER.finditer(data)), data.split(b"\n")
    if numbers and random.random() < 0.7:
        found = random.choice(numbers[: random.choice([4, None])])
        new = near(int(found[0]) if found[0].isdigit() else float(found[0]), random)
        return data[: found.start()] + str(new).encode() + data[found.end() :]
    at = random.randrange(len(lines))
    words = lines[at].split(b" ")
    words[random.randrange(len(words))] = random.choice(data.split() or [b""])
    lines[at : at + 1] = random.choice([[], [lines[at]] * 2, [b" ".join(words)], [b""]])
    return b"\n".join(lines)


def change_bytes(data, random):
    """Half of the changes fall near an end, where formats keep their sizes."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 8])):
        reach = min(len(data), random.choice([32, 400, len(data), len(data)]))
        at = random.randrange(reach or 1)
        at = at if random.random() < 0.8 else max(len(data) - 1 - at, 0)
        draw, length = random.random(), random.choice([1, 2, 4, 8])
        if draw < 0.3 and data:
            data[at] ^= 1 << random.randrange(8)
        elif draw < 0.7:
            number = random.choice(_INTEGERS) % 256**length
            data[at : at + length] = number.to_bytes(length, random.choice(["little", "big"]))
        elif draw < 0.8:
            data[at : at + length] = random.randbytes(length)
        elif draw < 0.9:
            data[at : at + length] = random.choice([b"", data[at : at + length] * 9])
        else:
            del data[at:]
    return bytes(data)

"""How far a file may expand when it is read. docs/limits.md explains it."""

_ALLOWANCE = 64 * 2**20
_MOST_EXPANSION = 2048  # deflate reaches 1032, and float16 is read as float32


def most_bytes_from(held: int) -> int:
    """What may be allocated on the word of `held` bytes."""
    return max(_ALLOWANCE, _MOST_EXPANSION * held)

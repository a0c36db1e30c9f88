"""Parses amounts of memory as people write them."""

import re

MB = 10**6
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(amount: int | str) -> int:
    """Returns the bytes in an amount such as `300MB` or `1.5 GiB`. An integer is a number of bytes."""
    if isinstance(amount, int) and amount > 0:
        return amount
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", str(amount).lower())
    if match and match[2] in _UNITS and (count := round(float(match[1]) * _UNITS[match[2]])):
        return count
    raise ValueError(f"{amount!r} is not an amount of memory. Write a size and a unit, such as 300MB or 8GiB")

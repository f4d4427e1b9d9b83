"""Bit addresses as users type them."""

import numbers
import re
import reprlib

from faultscope.base.arguments import refuse_thousands
from faultscope.base.errors import InputError

_NUMBER = r"0x[0-9a-f_]{1,24}|\d{1,3}(?:,\d{3}){1,7}|[\d_]{1,30}"
_ADDRESS = re.compile(rf"({_NUMBER})(?:\s*:\s*([0-7]))?", re.IGNORECASE | re.ASCII)


def listed_address(address: int | str, what: str) -> int:
    """An address from a place that takes several."""
    require_unambiguous(address, what)
    return parse_address(address)


def require_unambiguous(addresses: int | str, what: str) -> None:
    """Refuse commas that could part either addresses or thousands.

    400,000,014 is one address, since no list has a number such as 014.
    """
    if isinstance(addresses, str) and not (_ADDRESS.fullmatch(addresses.strip()) and ",0" in addresses):
        refuse_thousands(addresses, what)


def parse_address(address: int | str) -> int:
    """`8 * byte + bit`, from that number or from `BYTE:BIT`, in decimal or hexadecimal."""
    if not isinstance(address, str):
        if isinstance(address, bool) or not isinstance(address, numbers.Integral):
            raise InputError(f"{reprlib.repr(address)} is no bit address. Give a whole number, or text.")
        return int(address)
    match = _ADDRESS.fullmatch(address.strip())
    digits = re.sub("[,_]", "", match[1]).lower() if match else ""
    if not match or digits in ("", "0x"):
        raise InputError(
            f"{address[:80]!r} is no bit address. Give 8 * byte + bit, or BYTE:BIT with a bit from 0 to 7; "
            "hexadecimal starts with 0x."
        )
    number = int(digits, 16 if digits.startswith("0x") else 10)
    return number if match[2] is None else 8 * number + int(match[2])

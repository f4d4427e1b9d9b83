"""What every bit of a model is."""

from faultscope.bitmap import BitMap, Site, parse_address
from faultscope.bitmap.summary import Summary, summarize
from faultscope.container import open_model
from faultscope.files import StrPath


def inspect(model: StrPath) -> Summary:
    """Describe a model from its header. A URL or an `hf:` name is not downloaded."""
    return summarize(open_model(model, header_only=True))


def locate(model: StrPath, bit: int | str) -> Site:
    """Say what one bit is. `bit` is `8 * byte + bit`, or text such as `"0x1f00:6"`."""
    return BitMap(open_model(model, header_only=True)).locate(parse_address(bit), with_value=True)

"""What every bit of a model is."""

from typing import TYPE_CHECKING, Literal, overload

from faultscope.base.arguments import checked
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath
from faultscope.layout.bitmap import BitMap, Site, parse_address
from faultscope.layout.bitmap.summary import Summary, summarize
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import on_build

if TYPE_CHECKING:
    from faultscope.compare.records import TracedSummary


@overload
def inspect(
    model: StrPath,
    *,
    provenance: Literal[True],
    source: StrPath | None = None,
    llama_cpp: StrPath | None = None,
) -> "TracedSummary": ...
@overload
def inspect(
    model: StrPath,
    *,
    provenance: bool = False,
    source: StrPath | None = None,
    llama_cpp: StrPath | None = None,
) -> Summary: ...
@checked
@on_build
def inspect(
    model: StrPath,
    *,
    provenance: bool = False,
    source: StrPath | None = None,
    llama_cpp: StrPath | None = None,
) -> Summary:
    """Describe a model from its header. A URL or an `hf:` name is not downloaded unless `source` is given.

    `provenance` adds how the file was made, also from samples of its values if it is on this machine.
    `source` is the unquantized model, from which the routes to those values are tried.
    """
    if source is not None and not provenance:
        raise InputError(
            f"{option('source')} is for tracing where a file came from, so give {option('provenance')} too."
        )
    opened = open_model(model, header_only=source is None)
    if not provenance:
        return summarize(opened)
    from faultscope.compare.provenance.inspection import with_provenance

    return with_provenance(summarize(opened), opened, None if source is None else open_model(source))


@checked
def locate(model: StrPath, bit: int | str) -> Site:
    """Say what one bit is. `bit` is `8 * byte + bit`, or text such as `"0x1f00:6"`."""
    return BitMap(open_model(model, header_only=True)).locate(parse_address(bit), with_value=True)

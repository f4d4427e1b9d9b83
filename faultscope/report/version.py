"""What reports and `--version` say of a build of llama.cpp."""

from collections.abc import Iterator
from pathlib import Path

from faultscope.llamacpp.builds import Build

_LACKS = {
    "quantizer_options": "quantize with an importance matrix or with types for single tensors",
    "draft_layers": "load the layers that draft further tokens, so `check` does not try them",
}


def ran_on(backend: str | None, build: Build | None) -> str:
    """The back end, and the build unless it is the default one."""
    return f"on {backend}" if build is None or build.is_packaged else f"on {backend} in {build}"


def version_lines(build: Build, folder: Path) -> Iterator[str]:
    yield f"{build}, with ggml {build.ggml}, in {folder}"
    if types := [lack for lack in build.lacks if lack not in _LACKS]:
        yield f"  This build can't read tensors of the types {', '.join(types)}."
    for lack in filter(_LACKS.__contains__, build.lacks):
        yield f"  Through faultscope, this build can't {_LACKS[lack]}."

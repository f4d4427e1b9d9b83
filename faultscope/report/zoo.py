"""The zoo in a terminal."""

from pathlib import Path

from faultscope.report.text import Lines, counted, headline, size, table
from faultscope.zoo.commands import ZooBuild, ZooListing


def listing_lines(listing: ZooListing) -> Lines:
    yield headline(f"{counted(len(listing.models), 'model')}, {counted(len(listing.files), 'file')} cached")
    for model in listing.models:
        entry = model.checkpoint
        yield ""
        yield headline(f"{model.name}  {entry.description}".rstrip())
        if entry.source != model.name:
            yield f"  from {entry.source}"
        if model.files:
            yield "  cached: " + ", ".join(map(_recipe_name, model.files))
    yield ""
    yield "zoo build also takes any OWNER/REPO, checkpoint folder, or GGUF in F16, BF16 or F32."
    yield f"Formats: {', '.join(listing.quants)}"
    yield "Variants:"
    yield from table(("", ""), listing.variants.items(), align="ll")


def _recipe_name(file: str) -> str:
    """A cached file's name starts as its folder's does."""
    path = Path(file)
    return path.stem.removeprefix(path.parent.name.rpartition("-")[0] + "-")


def build_lines(build: ZooBuild) -> Lines:
    for path, record in zip(build.files, build.records, strict=True):
        yield f"{path}  {size(record.n_bytes)}  sha256 {record.sha256[:12]}"

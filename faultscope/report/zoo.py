"""The zoo in a terminal."""

from pathlib import Path

from faultscope.report.text import Lines, counted, headline, size, table
from faultscope.zoo.results import ZooBuild, ZooListing


def listing_lines(listing: ZooListing) -> Lines:
    yield headline(f"{counted(len(listing.models), 'model')}, {counted(len(listing.files), 'file')} cached")
    for model in listing.models:
        entry = model.checkpoint
        yield ""
        yield headline(f"{model.name}  {entry.description}".rstrip())
        yield f"  from {entry.path or f'{entry.repo} at {entry.revision}'}"
        if model.files:
            yield "  cached: " + ", ".join(Path(f).stem.removeprefix(f"{model.name}-") for f in model.files)
    yield ""
    yield f"Formats: {', '.join(listing.quants)}"
    yield "Variants:"
    yield from table(("", ""), listing.variants.items(), align="ll")


def build_lines(build: ZooBuild) -> Lines:
    for path, record in zip(build.files, build.records, strict=True):
        yield f"{path}  {size(record.n_bytes)}  sha256 {record.sha256[:12]}"

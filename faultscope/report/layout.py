"""`inspect` and `locate` in the terminal."""

from faultscope.layout.bitmap import Site
from faultscope.layout.bitmap.summary import Summary
from faultscope.report.text import Lines, counted, dimensions, headline, note_lines, percent, size, table

_TOKEN_CHARACTERS = 60


def summary_lines(summary: Summary, *, tensors: bool = False) -> Lines:
    density = f" at {summary.bits_per_weight:.2f} bits each" if summary.bits_per_weight else ""
    label = f"labelled {summary.label}" if summary.label else "no label"
    kind = summary.architecture or "no architecture"
    yield headline(f"{summary.name}: {kind}, {label}, {summary.weight_count:,} weights{density}")
    for problem in summary.problems:
        yield headline(f"damaged: {problem.message}", good=False)
    shards = f" in {len(summary.files)} shards" if len(summary.files) > 1 else ""
    facts = {
        "file": f"{size(summary.file_bytes)}{shards}",
        "format": f"GGUF v{summary.version}, aligned to {summary.alignment:,} bytes",
        "tensors": f"{summary.tensor_count:,} in {summary.tensor_bytes:,} bytes",
        "head": {True: "tied to the embedding", False: "its own tensor", None: "none"}[summary.head_tied],
        "streamed": f"{size(summary.streamed_bytes_per_token)} per token",
    }
    for key, token in summary.special_tokens.items():
        job = key.removeprefix("tokenizer.ggml.").removesuffix("_id").replace("_", " ")
        text = "is not in the vocabulary" if token.text is None else f'"{token.text[:_TOKEN_CHARACTERS]}"'
        facts[job] = f"{token.id} {text}"
    yield from table(("", ""), facts.items(), align="ll")
    if summary.types:
        yield ""
        yield from table(
            ("type", "tensors", "bytes", "share"),
            (
                (name, f"{summary.types[name]:,}", size(n), percent(n / (summary.tensor_bytes or 1)))
                for name, n in summary.type_bytes.items()
            ),
        )
    yield ""
    yield from table(
        ("bit class", "bits", "share"),
        ((name, f"{n:,}", percent(n / (8 * summary.file_bytes))) for name, n in summary.bits.items() if n),
    )
    if tensors:
        yield ""
        yield from table(
            ("tensor", "type", "shape", "byte offset", "bytes"),
            (
                (t.name, t.type, dimensions(t.shape), f"{t.byte_offset:,}", f"{t.n_bytes:,}")
                for t in summary.tensors
            ),
            align="lllrr",
        )
    if notes := summary.notes[len(summary.problems) :]:
        yield ""
        yield from note_lines(notes)


def describe_site(site: Site) -> str:
    """Where a bit lies, in one line."""
    if site.region != "tensor":
        where = " ".join(filter(None, (site.region.replace("_", " "), site.key or site.tensor)))
        return f"{where}  {site.field}, bit {site.field_bit}" if site.field else where
    if site.block is None:
        return f"{site.tensor}  {site.type}, which can't be decoded"
    unit = "weight" if site.bit_class.startswith("float") else "block"
    return (
        f"{site.tensor}  {site.type} {unit} {site.block:,}  {bit_name(site.bit_class, site.field, site.rank)}"
    )


def bit_name(bit_class: str, field: str | None, rank: int | None) -> str:
    """A bit's job in words, such as `scale d, exponent bit 4`."""
    kind, _, part = bit_class.partition("_")
    owner = "" if kind == "float" else f"{kind} {field}, "
    if part == "sign":
        return f"{owner}sign bit"
    return f"{owner}{part} bit {rank}" if part else f"{owner}bit {rank}"


def stored_value(value: float | None) -> str:
    """A stored number in five digits, which tell any two fp16 numbers apart."""
    return "-" if value is None else format(value, "d" if isinstance(value, int) else ",.5g")


def site_lines(site: Site) -> Lines:
    yield headline(describe_site(site))
    facts = {
        "address": f"{site.bit} (byte {site.byte_offset:,}, bit {site.bit % 8})",
        "shard": site.shard + 1 if site.shard else None,
        "class": site.bit_class,
        "role": site.role,
        "layer": site.layer,
        "expert": site.expert,
        "row": site.row,
        "field": site.field and f"{site.field}, bit {site.field_bit}",
        "value": None if site.value is None else stored_value(site.value),
        "reaches": None if site.block is None else _reach(site.weight_indices),
    }
    yield from table(("", ""), ((key, str(v)) for key, v in facts.items() if v is not None), align="ll")


def _reach(weights: tuple[int, ...]) -> str:
    consecutive = len(weights) > 2 and weights[-1] - weights[0] == len(weights) - 1
    which = f"{weights[0]} to {weights[-1]}" if consecutive else ", ".join(map(str, weights))
    return counted(len(weights), "weight") + (f": {which}" if which else "")

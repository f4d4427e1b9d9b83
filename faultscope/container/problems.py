"""Damage that shows in one file's structure, without reading its tensors."""

from collections import Counter
from collections.abc import Iterator

from faultscope.container.identify import JOIN_PIECES, piece_number
from faultscope.container.model import Problem, Shard

_AGAIN = "Download or convert it again."


def find_problems(shard: Shard) -> Iterator[Problem]:
    yield from _length_problems(shard)
    yield from _placement_problems(shard)
    name = shard.source.name
    seen = Counter(entry.key for entry in shard.entries)
    for key, entry in {entry.key: entry for entry in shard.entries if seen[entry.key] > 1}.items():
        message = f"{name} has a duplicate key: {key} appears {seen[key]} times, so llama.cpp refuses it."
        yield Problem("duplicate_key", f"{message} {_AGAIN}", byte_offset=entry.start)


def _length_problems(shard: Shard) -> Iterator[Problem]:
    source = shard.source
    cut = [tensor for tensor in shard.tensors if tensor.n_bytes_present < tensor.n_bytes]
    if cut:
        first = min(cut, key=lambda tensor: tensor.byte_offset)
        found = f"{first.name} ends at byte {first.end - shard.start:,} but the file has {source.n_bytes:,}"
        if len(cut) > 1:
            found += f", and {len(cut) - 1:,} more tensors are missing"
        if piece_number(source.file_name):
            message = f"{source.name} is the first piece of a file cut up for upload: {found}. {JOIN_PIECES}"
            yield Problem("piece", message, first.name, shard.end)
        else:
            message = f"{source.name} is truncated: {found}. Download it again."
            yield Problem("truncated", message, first.name, shard.end)
        return
    used = max((tensor.end for tensor in shard.tensors), default=shard.table_end)
    padded = used + -(used - shard.start) % shard.alignment
    if shard.end <= padded:
        return
    # A file that was appended follows the last tensor at once, or after its padding.
    glued = any(source.read(at - shard.start, 4) == b"GGUF" for at in (used, padded))
    extra = f"{source.name} has {shard.end - padded:,} extra trailing bytes after its last tensor"
    if glued and shard.get("split.count"):
        message = (
            f"{extra}, starting with a second header: its shards were concatenated. "
            "Keep shards as separate files, or merge them with llama-gguf-split --merge."
        )
        yield Problem("concatenated_shards", message, byte_offset=padded)
    else:
        message = f"{extra}, as a download that was resumed wrongly leaves. Download it again."
        yield Problem("surplus_bytes", message, byte_offset=padded)


def _placement_problems(shard: Shard) -> Iterator[Problem]:
    name = shard.source.name
    furthest = None
    for tensor in sorted(shard.tensors, key=lambda tensor: tensor.byte_offset):
        where = tensor.name, tensor.byte_offset
        if tensor.type.known and tensor.shape[0] % tensor.type.layout.n_weights:
            found = f"rows of {tensor.shape[0]:,} weights, which {tensor.type.name} blocks don't divide"
            yield Problem("bad_shape", f"{name}: {tensor.name} has {found}. {_AGAIN}", *where)
        if (tensor.byte_offset - shard.start) % shard.alignment:
            found = f"starts at byte {tensor.byte_offset:,}, off the alignment of {shard.alignment:,}"
            yield Problem("misaligned", f"{name}: {tensor.name} {found}. {_AGAIN}", *where)
        if furthest and tensor.n_bytes and tensor.byte_offset < furthest.end:
            shared = min(furthest.end, tensor.end) - tensor.byte_offset
            message = f"{name}: {furthest.name} and {tensor.name} overlap by {shared:,} bytes. {_AGAIN}"
            yield Problem("overlap", message, furthest.name, tensor.byte_offset)
        if not furthest or tensor.end > furthest.end:
            furthest = tensor

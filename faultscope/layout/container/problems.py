"""Damage that shows in the structure of a file or of a shard set, without reading tensors.

No command runs or copies a model that has such a problem. What leaves a model usable is in `oddities`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from faultscope.layout.container.identify import JOIN_PIECES, describe_text_transfer, piece_number
from faultscope.layout.container.model import Problem, Shard, Tensor

PROBLEM_KINDS = (
    "truncated", "surplus_bytes", "piece", "text_transfer",
    "missing_shard", "unreadable_shard", "wrong_shard", "concatenated_shards", "stale_split_keys",
    "past_the_end", "overlap", "misaligned", "bad_shape", "duplicate_tensor", "duplicate_key",
)  # fmt: skip
_AGAIN = "Download or convert it again."


def find_problems(shard: Shard) -> Iterator[Problem]:
    """Those of one file."""
    for problem in _length_problems(shard):
        n_bytes_short = sum(tensor.n_bytes - tensor.n_bytes_present for tensor in shard.tensors)
        if transfer := describe_text_transfer(shard.source, n_bytes_short=n_bytes_short):
            yield Problem("text_transfer", f"{shard.source.name} {transfer}")
        else:
            yield problem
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
        if len(cut) == 1 and _has_its_length(shard, first):
            cause = "The length fits the other tensors, so this one's offset or shape is wrong"
            message = f"{source.name} has a damaged tensor table: {found}. {cause}. {_AGAIN}"
            yield Problem("past_the_end", message, first.name, first.entry_start)
        elif piece_number(source.file_name):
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


def _has_its_length(shard: Shard, stray: Tensor) -> bool:
    """Whether the file ends with the table's last tensor, once the stray one is put after its neighbour."""
    *others, last = shard.tensors
    start = last.byte_offset
    if last is stray:
        start = others[-1].end if others else shard.data_start
        start += -(start - shard.start) % shard.alignment
    return 0 <= shard.end - (start + last.n_bytes) < shard.alignment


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


def set_problems(entered: Shard, shards: Sequence[Shard]) -> Iterator[Problem]:
    """Those of a set whose files are each sound. `entered` is the one that was named."""
    name, count = entered.source.name, entered.get("split.count")
    if not isinstance(count, int) or count < 2:
        return
    expected, found = entered.get("split.tensors.count"), sum(len(shard.tensors) for shard in shards)
    if len(shards) == 1 and expected == found:
        yield Problem(
            "stale_split_keys",
            f"{name} holds all {found:,} tensors of its model, but a stale split.count still calls it one of "
            f"{count} shards, so llama.cpp refuses it. Set that key to 0.",
        )
    elif len(shards) == 1:
        advice = f"Name the files NAME-00001-of-{count:05}.gguf and so on, in one folder."
        yield Problem(
            "missing_shard", f"{name} is one of {count} shards, and the others are missing. {advice}"
        )
    elif isinstance(expected, int) and expected != found:
        message = (
            f"The shards of {name} hold {found:,} tensors instead of {expected:,}, so they are of two sets."
        )
        yield Problem("wrong_shard", f"{message} Download them again.")


def duplicate_tensors(name: str, shards: Sequence[Shard]) -> Iterator[Problem]:
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    seen = Counter(tensor.name for tensor in tensors)
    for tensor in {tensor.name: tensor for tensor in tensors if seen[tensor.name] > 1}.values():
        message = f"{name} has a duplicate tensor: {tensor.name} appears {seen[tensor.name]} times."
        yield Problem("duplicate_tensor", f"{message} {_AGAIN}", tensor.name, tensor.entry_start)

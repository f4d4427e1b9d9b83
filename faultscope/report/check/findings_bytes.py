"""Sentences for damaged bytes. What to do about them is the same for all of a model's, and is added later."""

import math

from faultscope.integrity.differences import Changed, ChangedSpan, Difference, WrongLength
from faultscope.integrity.findings import Finding
from faultscope.integrity.proof import DigestMismatch, MissingBlob
from faultscope.integrity.rules.text import ForeignText
from faultscope.integrity.rules.values import BadValue, Garbled
from faultscope.integrity.rules.zeros import Zeroed
from faultscope.report.layout import bit_name
from faultscope.report.lists import first_of, some

BAD_BYTES = (
    BadValue,
    Garbled,
    Zeroed,
    ForeignText,
    Changed,
    ChangedSpan,
    WrongLength,
    DigestMismatch,
    MissingBlob,
)
_BITS_IN_MESSAGE = 4


def describe_damage(finding: Finding) -> str | None:
    match finding:
        case BadValue():
            return _bad_value(finding)
        case Garbled(byte_offset=int(start), n_bytes=int(n_bytes)):
            return (
                f"{finding.tensor}, bytes {start:,} to {start + n_bytes:,}: {finding.n_blocks:,} blocks hold "
                "outliers or values that are not finite, in a file with too many to list."
            )
        case Zeroed():
            extent = "all its" if finding.whole_tensor else f"from block {finding.block or 0:,} on,"
            cause = "an unfinished download" if finding.to_the_end else "a lost write"
            return (
                f"{finding.tensor} at byte {finding.byte_offset:,}: {extent} {finding.n_bytes:,} bytes are "
                f"zero, as {cause} leaves them."
            )
        case ForeignText():
            return (
                f"{some(list(finding.tensors))}, from byte {finding.byte_offset:,}: {finding.n_bytes:,} "
                f"bytes are text, such as a server's error page: {finding.excerpt!r}."
            )
        case Changed():
            return f"{_place(finding)}: {_changed_bits(finding)}."
        case ChangedSpan(byte_offset=None):
            return "Its SHA-256 differs from the seal's, though no checksum shows where."
        case ChangedSpan(n_bits=None):
            return (
                f"{_place(finding)}: these {finding.n_bytes:,} bytes lie in sectors that differ from the "
                f"{finding.baseline}."
            )
        case ChangedSpan():
            return (
                f"{_place(finding)}: {finding.n_bits:,} bits differ from the {finding.baseline}, too many "
                "to list."
            )
        case WrongLength(kind="missing_shard"):
            return f"{finding.file} is missing."
        case WrongLength():
            found = "is truncated" if finding.kind == "truncated" else "has extra trailing bytes"
            baseline = "the sealed file" if finding.baseline == "seal" else "the reference"
            return (
                f"{finding.file} {found}: it has {finding.n_bytes_found:,} bytes, which differs from the "
                f"{finding.n_bytes_expected:,} of {baseline}."
            )
        case DigestMismatch():
            return (
                f"{finding.file} fails its digest: its SHA-256 is {finding.sha256}, which differs from the "
                f"{finding.expected} from {finding.origin}."
            )
        case MissingBlob():
            return f"{finding.model} is missing its blob: there is no {finding.file}."
    return None


def block_place(finding: Finding, type_name: str) -> str:
    return f"{finding.tensor}, {type_name} block {finding.block:,} at byte {finding.byte_offset:,}"


def _bad_value(finding: BadValue) -> str:
    what = f"the scale {finding.field}" if finding.field else "the weight"
    if finding.log2_excess is None:
        found = f"{what} is not finite ({'infinity' if math.isinf(finding.value) else 'NaN'})."
    else:
        how = f"2^{abs(finding.log2_excess):.1f} times too {'large' if finding.log2_excess > 0 else 'small'}"
        found = f"{what} is an outlier: {finding.value:.4g}, about {how} for its neighbours."
    if finding.likely_bit is not None:
        found += (
            f" It was probably {finding.likely_value:.4g} until exponent bit {finding.exponent_bit} flipped"
            f" (bit {finding.likely_bit})."
        )
    return f"{block_place(finding, finding.type)}: {found}"


def _place(finding: Difference) -> str:
    if finding.key is not None:
        place = f"The key {finding.key}"
    elif finding.tensor is None:
        place = f"The {finding.region}"
    elif finding.region == "tensor_table":
        place = f"The table entry of {finding.tensor}"
    elif finding.block is None:
        place = finding.tensor
    else:
        return block_place(finding, str(finding.type))
    return f"{place} at byte {finding.byte_offset:,}"


def _changed_bits(finding: Changed) -> str:
    bits, meaning = finding.bits, finding.meaning
    if len(bits) > 1:
        shown = first_of(bits[:_BITS_IN_MESSAGE], len(bits))
        return f"{len(bits):,} bits ({shown}) differ from the {finding.baseline}"
    role = f" ({bit_name(meaning.bit_class, meaning.field, meaning.rank)})" if meaning else ""
    return f"bit {bits[0]} differs from the {finding.baseline}{role}"

"""A build's layout is told from its defaults. Offsets are those of a C compiler for each build's llama.h."""

import struct

import pytest

from faultscope.llamacpp.structs import CONTEXT_PARAMS, MODEL_PARAMS, ROOM_BYTES, declaration_of, recognise

pytestmark = pytest.mark.fast

JUNK = 0xA5


def returned(*parts):
    """The bytes of a struct, from pairs of a format and its values. C leaves its padding undefined."""
    data = bytearray()
    for kind, *values in parts:
        data += bytes([JUNK]) * (-len(data) % struct.calcsize(kind)) + struct.pack(
            kind * len(values), *values
        )
    return bytes(data).ljust(ROOM_BYTES, bytes([JUNK]))


def model_defaults(modes, flags):
    return returned(("P", 0, 0), ("i", -1, 1, *modes, 0), ("P", 0, 0, 0, 0), ("?", *flags))


def context_defaults(counts=(), typed=(), defrag=(), cache=()):
    return returned(
        ("i", 512, 2048, 512, 1, *counts, 4, 4, *typed, -1, -1, -1, -1),
        ("f", 0, 0, -1, -1, -1, -1, 0, *defrag),
        ("P", 0, 0),
        ("i", 1, 1),
        *cache,
        ("P", 0, 0),
        ("?", 0, 1, 1, 1, 1, 0),
    )


@pytest.mark.parametrize(
    ("defaults", "offsets"),
    [
        (model_defaults([], [0, 1, 0, 0, 0, 1, 0, 0]), {"use_mmap": 65, "no_alloc": 71}),
        (model_defaults([1], [0, 0, 1, 0, 0]), {"load_mode": 24, "no_alloc": 68}),
        (model_defaults([-1], [0, 0, 1, 0, 0, 0]), {"load_mode": 24, "no_alloc": 68}),
        (model_defaults([-1, 1], [0, 0, 1, 0, 0, 0]), {"load_mode": 24, "lazy_mode": 28, "no_alloc": 76}),
    ],
)
def test_each_way_of_saying_how_to_load_is_recognised(defaults, offsets):
    found = recognise(MODEL_PARAMS, defaults)
    names = [name for name in ("use_mmap", "load_mode", "lazy_mode", "no_alloc") if hasattr(found, name)]
    assert {name: getattr(found, name).offset for name in names} == offsets


@pytest.mark.parametrize(
    ("defaults", "offsets"),
    [
        (context_defaults(defrag=[-1]), (16, 72, 117)),
        (context_defaults([0], [0], [-1]), (20, 80, 125)),
        (context_defaults([0, 0], [0], [-1]), (24, 88, 133)),
        (context_defaults([0, 0, 1], [0], [-1]), (28, 88, 133)),
        (context_defaults([0, 0, 1], [0]), (28, 88, 133)),
        (context_defaults([0, 0, 1], [0], cache=[("N", 0)]), (28, 88, 141)),
        (context_defaults([0, 0, 1], [0], cache=[("N", 0), ("f", 0)]), (28, 88, 149)),
    ],
)
def test_each_layout_of_a_context_is_recognised(defaults, offsets):
    found = recognise(CONTEXT_PARAMS, defaults)
    assert (found.n_threads.offset, found.cb_eval.offset, found.kv_unified.offset) == offsets


def test_an_unknown_member_is_placed_by_the_header_only_if_the_defaults_bear_it_out():
    def header(*middle):
        names = ["devices", "tensor_buft_overrides", "n_gpu_layers", "split_mode", "load_mode", "lazy_mode"]
        later = [member.name for member in MODEL_PARAMS[6:] if not member.optional]
        lines = [*(f"T {name};" for name in names), *middle, *(f"T {name}; // a; {{b}}" for name in later)]
        return declaration_of("params", "struct params {\n" + "\n".join(lines) + "\n};")

    defaults = model_defaults([-1, 1, 7, 7], [0, 0, 1, 0, 0])
    assert recognise(MODEL_PARAMS, defaults) is None
    assert recognise(MODEL_PARAMS, defaults, header()) is None
    assert recognise(MODEL_PARAMS, defaults, header("enum e one;", "int32_t two;")).no_alloc.offset == 84


def test_a_member_that_the_build_lacks_cannot_be_set():
    with pytest.raises(AttributeError):
        recognise(CONTEXT_PARAMS, context_defaults(defrag=[-1]))().ctx_type = 1

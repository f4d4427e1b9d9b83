"""How fast files run."""

from collections.abc import Sequence
from typing import Annotated, Unpack

from msgspec import Meta

from faultscope.base.arguments import as_list, checked
from faultscope.base.files import StrPath
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import EngineOptions, settings_of
from faultscope.speed.comparison import measure_speeds
from faultscope.speed.records import Benchmark
from faultscope.speed.timing import Workload

MAX_ROUNDS = 1000
MAX_POSITIONS = 1 << 20


@checked
@on_build
def bench(
    models: StrPath | Sequence[StrPath],
    *,
    rounds: Annotated[int, Meta(ge=2, le=MAX_ROUNDS)] = 8,
    prompt_tokens: Annotated[int, Meta(ge=1, le=MAX_POSITIONS)] = 128,
    decode_tokens: Annotated[int, Meta(ge=1, le=MAX_POSITIONS)] = 32,
    depth: Annotated[int, Meta(ge=0, le=MAX_POSITIONS)] = 0,
    sweep: bool = False,
    **options: Unpack[EngineOptions],
) -> Benchmark:
    """Time files in interleaved rounds, and compare each with the first.

    `depth` tokens are in the KV cache before each timing. `sweep` also decodes on 1, 2, 4... threads.
    """
    settings = settings_of(options)
    workload = Workload(prompt_tokens=prompt_tokens, decode_tokens=decode_tokens, depth=depth)
    names: list[StrPath] = as_list(models)
    return measure_speeds([open_model(n) for n in names], settings, workload, rounds=rounds, sweep=sweep)

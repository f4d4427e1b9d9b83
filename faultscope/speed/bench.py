"""How fast files run."""

from collections.abc import Sequence
from typing import Unpack

from faultscope.base.arguments import as_list, checked
from faultscope.base.files import StrPath
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import EngineOptions, settings_of
from faultscope.speed.comparison import measure_speeds
from faultscope.speed.records import Benchmark
from faultscope.speed.timing import Workload


@checked
@on_build
def bench(
    models: StrPath | Sequence[StrPath],
    *,
    rounds: int = 8,
    prompt_tokens: int = 128,
    decode_tokens: int = 32,
    depth: int = 0,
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

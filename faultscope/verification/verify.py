"""Hold a GGUF against something else that computes the same model."""

import contextlib
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from faultscope.base.arguments import checked
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, atomic_outputs, check_outputs, write_draft, write_text
from faultscope.base.progress import log
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import named_folder, on_build
from faultscope.llamacpp.settings import Settings
from faultscope.report.verify.findings import worded_verification
from faultscope.report.verify.summary import verify_page
from faultscope.verification.choices import no_side, require_extra
from faultscope.verification.records import Verification, conclude
from faultscope.verification.runtime.compare import against_runtime
from faultscope.verification.server.compare import against_baseline, against_server


@checked
@on_build
def verify(
    model: StrPath,
    *,
    checkpoint: StrPath | None = None,
    runtime: StrPath | None = None,
    gpu_layers: int | None = None,
    flash_attention: bool | None = None,
    server: str | None = None,
    server_model: str | None = None,
    record: StrPath | None = None,
    baseline: StrPath | None = None,
    tokens: Annotated[int, Meta(ge=2)] | None = None,
    threads: int | None = None,
    html: StrPath | None = None,
    force: bool = False,
    llama_cpp: StrPath | None = None,
) -> Verification:
    """Compare a model with one other side, stage by stage, and name the first place where they part.

    `checkpoint` is the folder or the `hf:owner/repo` that the model was converted from. `tokens` is the
    length of the text that both sides compute.

    `runtime` is a second build of llama.cpp, and `gpu_layers` puts layers on the GPU, in that build or in
    ours. Either is held against our build on the CPU, both with `flash_attention` unless that is False.

    `server` is the address of a llama-server or an Ollama, and `server_model` one of its models. Its key is
    read from FAULTSCOPE_API_KEY. If it agrees with the model, its answers are written to `record`. Given as
    `baseline`, that file takes the model's place, so that nothing is loaded.
    """
    opened = open_model(model)
    opened.require_sound()
    settings = Settings(threads=threads)
    sides: dict[str, object] = {"checkpoint": checkpoint, "server": server}
    sides |= {"gpu_layers": gpu_layers or None} if runtime is None else {"runtime": runtime}
    named = [option(name) for name, value in sides.items() if value is not None]
    if flash_attention is not None and runtime is None and not gpu_layers:
        raise InputError(f"{option('flash_attention')} needs {option('runtime')} or {option('gpu_layers')}.")
    if server is None and (server_model, record, baseline) != (None, None, None):
        raise InputError(
            f"{option('record')}, {option('baseline')} and {option('server_model')} need {option('server')}."
        )
    if server is not None and tokens is not None:
        raise InputError(f"A server is asked fixed prompts, so leave {option('tokens')} out.")
    if record is not None and baseline is not None:
        raise InputError(f"{option('record')} writes what {option('baseline')} reads. Give one of them.")
    if not named:
        raise no_side(opened)
    if len(named) > 1:
        raise InputError(f"{' and '.join(named)} each name a side. Compare with one at a time.")

    with contextlib.ExitStack() as stack:
        # The draft is made first, so that a page which can't be written stops the work before it starts.
        inputs = [*filter(None, [*(source.path for source in opened.sources), baseline])]
        drafts = stack.enter_context(atomic_outputs([html], force=force, inputs=inputs)) if html else []
        if checkpoint is not None:
            require_extra()
            from faultscope.verification.checkpoint.compare import against_checkpoint

            result = against_checkpoint(opened, checkpoint, settings, tokens)
        elif server is not None and baseline is not None:
            result = against_baseline(opened, server, server_model, baseline)
        elif server is not None:
            check_outputs([record] if record else [], force=force, inputs=inputs)
            result, healthy = against_server(opened, server, server_model, settings, recording=bool(record))
            if record and healthy:
                write_text(record, healthy.as_text(), force=force, inputs=inputs)
                log.info("Wrote the baseline %s", record)
            elif record:
                log.warning("No baseline was written, since the server doesn't agree with the model.")
        else:
            ours = replace(settings, flash_attention=flash_attention is not False)
            theirs = replace(ours, gpu_layers=gpu_layers or 0)
            if runtime is not None:
                theirs = replace(theirs, llama_cpp=str(named_folder(runtime, option("runtime"))))
            result = against_runtime(opened, ours, theirs, tokens)
        conclude(result)
        result = worded_verification(result)
        for draft in drafts:
            write_draft(draft, verify_page(result))
    return result

"""Hold a GGUF against something else that computes the same model."""

import contextlib

from faultscope.base.arguments import checked
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, atomic_outputs
from faultscope.layout.container import Model, open_model
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import Settings
from faultscope.report.verify import verify_page
from faultscope.verification.records import Verification


@checked
@on_build
def verify(
    model: StrPath,
    *,
    checkpoint: StrPath | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    html: StrPath | None = None,
    force: bool = False,
    llama_cpp: StrPath | None = None,
) -> Verification:
    """Compare a model with one other side, stage by stage, and name the first place where they part.

    `checkpoint` is the folder or the `hf:owner/repo` that the model was converted from. `tokens` is the
    length of the text that both sides compute.
    """
    opened = open_model(model)
    opened.require_sound()
    settings = Settings(threads=threads)
    sides = {"checkpoint": checkpoint}
    named = [option(name) for name, value in sides.items() if value is not None]
    if not named:
        raise _no_side(opened)
    if len(named) > 1:
        raise InputError(f"{' and '.join(named)} each name a side. Compare with one at a time.")

    with contextlib.ExitStack() as stack:
        # The draft is made first, so that a page which can't be written stops the work before it starts.
        drafts = stack.enter_context(atomic_outputs([html], force=force, inputs=opened.paths)) if html else []
        if checkpoint is not None:
            from faultscope.verification.checkpoint.compare import against_checkpoint

            result = against_checkpoint(opened, checkpoint, settings, tokens)
        for draft in drafts:
            draft.write_text(verify_page(result), "utf-8", errors="backslashreplace")
    return result


def _no_side(model: Model) -> InputError:
    return InputError(f"Name a side to compare {model.name} with.")

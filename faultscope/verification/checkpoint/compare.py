"""Every stage in turn, for a file and its checkpoint."""

from faultscope.base.errors import InputError
from faultscope.base.files import StrPath
from faultscope.layout.container import Model
from faultscope.llamacpp.runtime import RefusedError
from faultscope.llamacpp.settings import Settings
from faultscope.verification.checkpoint.folder import checkpoint_folder, source_tensors
from faultscope.verification.checkpoint.graph import compare_graphs
from faultscope.verification.checkpoint.side import CheckpointSide
from faultscope.verification.checkpoint.text import compare_templates, compare_tokens
from faultscope.verification.checkpoint.weights import compare_weights
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.records import Verification


def against_checkpoint(
    model: Model, checkpoint: StrPath, settings: Settings, n_tokens: int | None
) -> Verification:
    result = Verification(model=model.name, against=str(checkpoint))
    with GgufSide(model, settings) as ours:
        folder = checkpoint_folder(checkpoint)
        sources = source_tensors(folder)
        theirs = CheckpointSide(folder, sources, settings.threads)
        _require_same_size(model, theirs, checkpoint)
        result.llama_cpp = ours.build
        weights = compare_weights(model, sources)
        result.compared["weights"] = f"every weight of {len(model.tensors):,} tensors"
        compare_templates(ours, theirs, result)
        compare_tokens(ours, theirs, result)
        try:
            compare_graphs(ours, theirs, weights, n_tokens, result)
        except RefusedError as refusal:
            # The tensor that llama.cpp misses or can't take is among those named.
            result.findings += [*weights.findings, *(s for s in weights.suspects if s.kind != "derived")]
            if not result.findings:
                raise
            result.not_compared = dict.fromkeys(("layer", "logits"), str(refusal))
    return result


def _require_same_size(model: Model, theirs: CheckpointSide, checkpoint: StrPath) -> None:
    n_draft_layers = model.hyperparameter("nextn_predict_layers") or 0
    n_layers = (model.hyperparameter("block_count") or 0) - n_draft_layers
    our_size = n_layers, model.hyperparameter("embedding_length")
    their_size = tuple(
        getattr(theirs.text_config, name, None) for name in ("num_hidden_layers", "hidden_size")
    )
    if our_size != their_size:
        described = "{} layers of width {}".format
        raise InputError(
            f"{checkpoint} is a checkpoint of another model: a {theirs.text_config.model_type} with "
            f"{described(*their_size)}. {model.name} is a {model.architecture} with {described(*our_size)}."
        )

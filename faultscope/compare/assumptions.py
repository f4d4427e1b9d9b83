"""What llama.cpp takes for a key that a file lacks. It depends on the architecture, so llama.cpp is asked."""

import contextlib
import re

import msgspec

from faultscope.base.errors import EngineError
from faultscope.compare.records import KeyChange
from faultscope.layout.container import Model
from faultscope.llamacpp.loader import Answer, Loader

# The loader tells the values that it settles on only to its log, under these names.
_LOGGED_SETTINGS = {
    "attention.causal": "causal attn",
    "attention.clamp_kqv": "f_clamp_kqv",
    "attention.head_count_kv": "n_head_kv",
    "attention.key_length": "n_embd_head_k",
    "attention.max_alibi_bias": "f_max_alibi_bias",
    "attention.scale": "f_attn_scale",
    "attention.sliding_window": "n_swa",
    "attention.value_length": "n_embd_head_v",
    "expert_count": "n_expert",
    "expert_group_count": "n_expert_groups",
    "expert_group_used_count": "n_group_used",
    "expert_used_count": "n_expert_used",
    "expert_weights_norm": "expert_weights_norm",
    "expert_weights_scale": "expert_weights_scale",
    "logit_scale": "f_logit_scale",
    "pooling_type": "pooling type",
    "rope.dimension_count": "n_rot",
    "rope.freq_base": "freq_base_train",
    "rope.freq_base_swa": "freq_base_swa",
    "rope.scaling.factor": "freq_scale_train",
    "rope.scaling.finetuned": "rope_finetuned",
    "rope.scaling.original_context_length": "n_ctx_orig_yarn",
    "rope.scaling.type": "rope scaling",
    "rope.scaling.yarn_log_multiplier": "rope_yarn_log_mul",
    "vocab_size": "n_vocab",
}
_LOGGED_TOKENS = {
    f"tokenizer.ggml.{key}_token_id": f"{name} token"
    for key, name in {
        "bos": "BOS",
        "eos": "EOS",
        "eot": "EOT",
        "eom": "EOM",
        "unknown": "UNK",
        "seperator": "SEP",
        "padding": "PAD",
    }.items()
}
_ADDS_BOS, _ADDS_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"
_LOG_LINE = re.compile(r"print_info: (.+?) *= (.*)", re.DOTALL)


def with_assumptions(a: Model, b: Model, changes: list[KeyChange]) -> list[KeyChange]:
    """The changes with `assumed` filled in. llama.cpp is started only if it may have something to tell."""
    assumed: dict[str, str] = {}
    with Loader() as loader:
        for model, other_has_it in ((a, "only_b"), (b, "only_a")):
            askable = {*_logged_names(model), _ADDS_BOS, _ADDS_EOS}
            absent = [c.key for c in changes if c.change == other_has_it and c.key in askable]
            if absent and not model.problems:
                with contextlib.suppress(EngineError):
                    values = _settled_values(model, loader.ask(model))
                    assumed |= {key: values[key] for key in absent if key in values}
    return [msgspec.structs.replace(change, assumed=assumed.get(change.key)) for change in changes]


def _logged_names(model: Model) -> dict[str, str]:
    return {f"{model.architecture}.{key}": name for key, name in _LOGGED_SETTINGS.items()} | _LOGGED_TOKENS


def _settled_values(model: Model, answer: Answer) -> dict[str, str]:
    logged = {match[1]: match[2] for match in map(_LOG_LINE.match, answer.log) if match}
    values = {key: logged[name] for key, name in _logged_names(model).items() if name in logged}
    if "vocab type" in logged:
        values = dict.fromkeys(_LOGGED_TOKENS, "none") | values
    if answer.tokenizer:
        values |= {_ADDS_BOS: str(answer.tokenizer.adds_bos), _ADDS_EOS: str(answer.tokenizer.adds_eos)}
    return values

"""What llama.cpp tells only to its log, read into typed facts. No other module depends on its wording."""

import re
from collections.abc import Sequence

import msgspec

from faultscope.base.errors import EngineError
from faultscope.layout.container.vocabulary import TOKENS_KEY

# The names under which the loader logs the values that it settles on.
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
_UNKNOWN_KEYS = {
    "model architecture": "general.architecture",
    "pre-tokenizer type": "tokenizer.ggml.pre",
    "tokenizer": "tokenizer.ggml.model",
}
_SETTING = re.compile(r"print_info: (.+?) *= (.*)", re.DOTALL)
_NOT_ENDING = re.compile(r"removing '(.+?)' token from EOG list")
_QUANTIZED_TENSOR = r"(?m)^\[ *\d+/ *\d+\] +(\S+) +- \["
_CHOSEN_TYPE = re.compile(_QUANTIZED_TENSOR + r".*-> +[\d.]+ MiB \((\w+)\)$")


class LoadLog(msgspec.Struct, frozen=True, kw_only=True):
    """What the loader logged while it loaded a model, or tried to."""

    settings: dict[str, str] = {}
    """By the name in the log."""
    wanted_tensors: frozenset[str] = frozenset()
    lacks_pretokenizer: bool = False
    not_ending: frozenset[str] = frozenset()
    """Tokens that it knows to end a message, but not the turn."""

    def settled_values(self, architecture: str | None) -> dict[str, str]:
        """The value that llama.cpp took for each key, whether or not the file has it."""
        names = logged_keys(architecture)
        values = {key: self.settings[name] for key, name in names.items() if name in self.settings}
        if "vocab type" in self.settings:
            return dict.fromkeys(_LOGGED_TOKENS, "none") | values
        return values


class Complaint(msgspec.Struct, frozen=True, kw_only=True):
    """Why the loader refused a model. At most one fact besides `reason` is set."""

    reason: str
    unknown_key: str | None = None
    """The key whose value this build doesn't know."""
    missing_key: str | None = None
    missing_tensor: str | None = None
    has_stray_tensors: bool = False
    misshapen_tensor: tuple[str, tuple[int, ...]] | None = None
    """Its name, and the shape that was expected."""
    expected_rotary_dimensions: int | None = None


def logged_keys(architecture: str | None) -> dict[str, str]:
    """The metadata keys whose values the loader logs, with their names in the log."""
    return {f"{architecture}.{key}": name for key, name in _LOGGED_SETTINGS.items()} | _LOGGED_TOKENS


def read_load_log(pieces: Sequence[str]) -> LoadLog:
    lines = [piece.strip() for piece in pieces]
    return LoadLog(
        settings={match[1]: match[2] for match in map(_SETTING.match, lines) if match},
        wanted_tensors=frozenset(line.rpartition(" ")[2] for line in lines if "loading tensor " in line),
        lacks_pretokenizer=any("missing pre-tokenizer type" in line for line in lines),
        not_ending=frozenset(match[1] for match in map(_NOT_ENDING.search, lines) if match),
    )


def is_causal(pieces: Sequence[str]) -> bool:
    """Whether a new context is causal, from its log. Only the newest builds have a function that tells."""
    return not any(re.search(r"causal_attn += 0", piece) for piece in pieces)


def needs_target_context(logged: str) -> bool:
    """Whether a context failed only for being a draft model's, which shares that of its target.

    That depends on the build, the architecture and the tensors that the file has, so no key tells.
    """
    return "ctx_other" in logged


def is_failed_write(logged: str) -> bool:
    """Whether the quantizer failed to write, of which it says only that its stream failed."""
    return "iostream" in logged


def quantizer_failure(pieces: Sequence[str]) -> str:
    found = re.search(r"failed to quantize: (.*)", "".join(pieces))
    return found[1] if found else "it gave no reason"


def chosen_types(pieces: Sequence[str]) -> dict[str, str]:
    """The type that a dry run of the quantizer gives each tensor that it doesn't leave alone."""
    log = "".join(pieces)
    if not re.search(_QUANTIZED_TENSOR, log):
        raise EngineError("this build words its quantizer's log in a way that faultscope does not know")
    return {name: type_name.upper() for name, type_name in _CHOSEN_TYPE.findall(log)}


def reason_in(logged: str) -> str:
    """llama.cpp's first complaint, without the names of its functions and source files."""
    first = re.split(r"; (?:llama|gguf)_\w+: ", logged)[0]
    first = re.sub(r"^(?:(?:\w+_\w+|error loading model[a-z ]*): )+", "", first)
    return " ".join(re.sub(r"\S+\.(?:cpp|c|h):\d+: ", "", first).split())


def read_complaint(logged: str) -> Complaint:
    reason = reason_in(logged)
    if found := re.match(r"(?:unknown|unsupported) ([a-z -]+): '", reason):
        return Complaint(reason=reason, unknown_key=_UNKNOWN_KEYS.get(found[1]))
    if found := re.search(r"key not found in model: (\S+)", reason):
        return Complaint(reason=reason, missing_key=found[1])
    if reason.startswith("cannot find tokenizer merges"):
        return Complaint(reason=reason, missing_key="tokenizer.ggml.merges")
    if reason.startswith("cannot find tokenizer vocab"):
        return Complaint(reason=reason, missing_key=TOKENS_KEY)
    if found := re.search(r"tensor '(.+)' not found|missing tensor '(.+)'", reason):
        return Complaint(reason=reason, missing_tensor=found[1] or found[2])
    if found := re.match(r"tensor '(.+)' has wrong shape; expected ([\d, ]+), got", reason):
        return Complaint(reason=reason, misshapen_tensor=(found[1], tuple(map(int, found[2].split(",")))))
    if found := re.match(r"invalid n_rot: \d+, expected (\d+)", reason):
        return Complaint(reason=reason, expected_rotary_dimensions=int(found[1]))
    return Complaint(reason=reason, has_stray_tensors=reason.startswith("wrong number of tensors"))

"""Sentences for models whose bytes are intact, but whose making went wrong."""

from collections.abc import Sequence

from faultscope.integrity import companions, trial_run
from faultscope.integrity.findings import Finding, Remedies
from faultscope.integrity.rules import attachments, chat, experts, first_use, projector, special_tokens, zeros
from faultscope.integrity.rules.values import Overflow
from faultscope.layout.container.vocabulary import ADD_BOS_KEY, ADD_EOS_KEY
from faultscope.report.check.findings_bytes import block_place
from faultscope.report.check.fixes import quoted_token, with_keys
from faultscope.report.lists import first_of
from faultscope.report.text import counted, dimensions, number

_EXPERTS_SHOWN = 8
_CHARACTERS_SHOWN = 80


def describe_conversion(finding: Finding, remedies: Remedies) -> str | None:
    if described := _of_tokens(finding, remedies) or _of_chat(finding, remedies):
        return described.strip()
    return _of_weights(finding) or _of_running(finding) or _of_attachment(finding)


def _of_tokens(finding: Finding, remedies: Remedies) -> str | None:
    match finding:
        case special_tokens.MissingPretokenizer():
            return (
                "The BPE vocabulary names no pre-tokenizer (tokenizer.ggml.pre), so llama.cpp splits text by "
                "a default that may not be the model's. Convert it again with a current llama.cpp."
            )
        case special_tokens.IdOutOfRange():
            return (
                f"{finding.key} is {finding.token_id}, which is out of range for {finding.n_tokens} tokens, "
                "so llama.cpp ignores it. Correct it in the checkpoint, and convert it again."
            )
        case special_tokens.IdOnText():
            named = "is absent, so llama.cpp takes" if finding.by_default else "names"
            return (
                f"{finding.key} {named} {quoted_token(finding.token)}, which is ordinary text. Correct it in "
                "the checkpoint, and convert it again."
            )
        case special_tokens.BosNotAdded():
            fix = with_keys({ADD_BOS_KEY: True}, remedies)
            return (
                f"A {finding.architecture} model needs its BOS, {quoted_token(finding.token)}, before every "
                f"text, but {ADD_BOS_KEY} is not true. {fix or 'Convert it again.'}"
            )
        case special_tokens.BosUndefined():
            return (
                f"{ADD_BOS_KEY} asks for a BOS before every text, but no token is the BOS, so llama.cpp "
                "aborts when it tokenizes. Convert it again."
            )
        case special_tokens.EosAdded():
            token = quoted_token(finding.token) if finding.token else "the EOS"
            return (
                f"{ADD_EOS_KEY} is true, so every prompt ends with {token}, and the model takes it as "
                f"finished. {with_keys({ADD_EOS_KEY: False}, remedies)}"
            )
    return None


def _of_chat(finding: Finding, remedies: Remedies) -> str | None:
    match finding:
        case chat.BrokenTemplate():
            how = "render a plain conversation" if finding.parsed else "parse as Jinja"
            return (
                f"The template in {finding.key} does not {how} in llama.cpp: {finding.error}. Take the Jinja "
                "template from the model's checkpoint, and reword what llama.cpp's engine lacks."
            )
        case chat.MuteTemplate():
            return (
                "The chat template renders as Jinja without the user's message, so it is in another syntax "
                "or uses other names. Take the Jinja template from the model's checkpoint."
            )
        case chat.TurnUnopened():
            return (
                "The chat template never opens the assistant's turn: it adds nothing for "
                "add_generation_prompt, though a reply should follow "
                f"{finding.opening[-_CHARACTERS_SHOWN:]!r}. "
                "The model may go on as the user. Take the template from the model's checkpoint."
            )
        case chat.NoStop():
            eos = f"the EOS is {quoted_token(finding.eos)}" if finding.eos else "there is no EOS"
            return (
                f"The chat template ends a turn with {quoted_token(finding.token)}, but a runtime won't stop "
                f"generating there: {eos}, and no EOT key names it. "
                f"{with_keys({'tokenizer.ggml.eos_token_id': finding.token.id}, remedies)}"
            )
        case chat.MarkerAsText():
            return (
                f"The chat template's marker, {quoted_token(finding.token)}, has the type "
                f"{finding.token_type} instead of CONTROL, so prompts spell it in pieces. Mark it as "
                "special, and convert it again."
            )
        case chat.MarkerAbsent():
            return (
                f"The chat template's marker {finding.marker!r} is absent: it is not in the vocabulary, so "
                "prompts spell it in pieces. The template may be another model's."
            )
        case chat.MarkersUntrained():
            alike = "equal" if len(finding.tokens) > 1 else "equal to those of unused tokens"
            return (
                f"The chat template uses {' and '.join(map(quoted_token, finding.tokens))}, whose rows in "
                f"{finding.tensor} are {'zero' if finding.zero else alike}, so they are untrained. Use "
                "it as a base model, or train the embeddings too."
            )
    return None


def _experts(numbers: Sequence[int]) -> str:
    return first_of([f"expert {number}" for number in numbers[:_EXPERTS_SHOWN]], len(numbers))


def _of_weights(finding: Finding) -> str | None:
    match finding:
        case Overflow():
            what = f"the scale {finding.field}" if finding.field else "the weight"
            return (
                f"{block_place(finding, finding.type)}: {what} is not finite (infinity). That is an overflow "
                "and no flip: F16 ends at 65,504. Convert the model again to BF16, or mend the checkpoint."
            )
        case zeros.IdleBranch():
            return (
                f"{finding.tensor} is all zeros, so that part of its layer adds nothing. A merge that "
                "inserts layers does this on purpose, and they stay idle until they are trained."
            )
        case experts.EmptyExperts():
            return (
                f"{finding.tensor} has {finding.n_experts} experts, and these are empty, with every weight "
                f"zero: {_experts(finding.experts)}. Convert it again."
            )
        case experts.CopiedExperts():
            return (
                f"{finding.tensor} has {finding.n_experts} experts, and these are identical copies: "
                f"{_experts(finding.experts)}. Unless the mixture is freshly upcycled, convert it again."
            )
    return None


def _of_running(finding: Finding) -> str | None:
    match finding:
        case first_use.TokenizerAborts(n_bytes_without_token=0):
            return f"llama.cpp loads the vocabulary, but aborts on text: {finding.reason}. Convert it again."
        case first_use.TokenizerAborts():
            return (
                "llama.cpp loads the vocabulary, but aborts on a character that has no token. "
                "tokenizer.ggml.model calls it SentencePiece, which needs byte tokens such as <0x0A>, and "
                f"{finding.n_bytes_without_token} of the 256 are missing. Convert it again, with byte "
                "fallback or as the kind of tokenizer that it is."
            )
        case first_use.TextAltered():
            return (
                f"The tokenizer drops or alters text: a round trip through llama.cpp turns {finding.text!r} "
                f"into {finding.result[:_CHARACTERS_SHOWN]!r}. tokenizer.ggml.model is {finding.label!r}, "
                "and the vocabulary is of another kind or incomplete. Convert it again."
            )
        case first_use.DecodeAborts():
            found = f"llama.cpp loads the file, but aborts on the first token: {finding.reason}."
            if not finding.tensor:
                return f"{found} Convert it again."
            return (
                f"{found} It takes most norms, biases and other small tensors only in F32, but this file has "
                f"{counted(finding.n_suspects, 'tensor')} in another type, such as {finding.tensor} in "
                f"{finding.type}. Convert it again, with those in F32."
            )
        case trial_run.Garbage(ppl=None):
            return "The model writes garbage: its logits on the probe are not finite."
        case trial_run.Garbage():
            found = (
                f"The model writes garbage: its perplexity on the probe is {number(finding.ppl)}, where "
                f"guessing gives {finding.n_vocabulary:,}"
            )
            if not finding.learns_from_repeat:
                found += ", and it predicts a passage hardly better when it is repeated"
            return f"{found}. Convert it again, or compare it with one that works."
        case trial_run.RunFailed():
            return f"The model loads, but fails on the probe: {finding.reason}."
        case trial_run.PoorPredictions():
            return (
                f"Its perplexity on the probe is {number(finding.ppl)}, which is poor unless the text is in "
                "a language or of a kind that the model never learned."
            )
        case trial_run.BosCostly():
            return (
                f"Its perplexity on the probe would be {number(finding.ppl_otherwise)} instead of "
                f"{number(finding.ppl)} {'without' if finding.adds_bos else 'with'} a BOS, so {ADD_BOS_KEY} "
                f"should be {'false' if finding.adds_bos else 'true'}."
            )
    return None


def _of_attachment(finding: Finding) -> str | None:
    refuses, again = "llama.cpp refuses the adapter:", "Convert it again."
    match finding:
        case attachments.AdapterKey():
            return f"{refuses} {finding.key} must be {finding.expected}. {again}"
        case attachments.AdapterStray():
            return f"{refuses} {finding.tensor} is no lora_a, lora_b or norm. Convert it again without it."
        case attachments.AdapterHalfPair():
            return f"{refuses} {finding.tensor} is missing, so its pair is not whole. {again}"
        case attachments.AdapterRanksDiffer(ranks=(of_a, of_b)):
            return f"{refuses} for {finding.tensor}, lora_a has rank {of_a} and lora_b rank {of_b}. {again}"
        case attachments.AdapterIdle():
            why = "one matrix of every pair is zero" if finding.n_pairs else "it has no LoRA matrices"
            return f"The adapter has no effect: {why}. Save the trained adapter, and convert it again."
        case attachments.BadDirection():
            return (
                f"llama.cpp refuses the control vector: {finding.tensor} is not an F32 vector named "
                "direction.N, with layers counted from 1. Export it again."
            )
        case attachments.DraftRefused():
            return (
                f"llama.cpp can't draft with the file's MTP layers: {finding.reason}. Convert it again, or "
                "use the fork that it was made for."
            )
        case companions.ProjectorMisfit():
            return (
                f"The projector gives embeddings {finding.width} wide, but {finding.base} takes them "
                f"{finding.base_width} wide. Use the projector that was made for that model."
            )
        case companions.AdapterOfOtherArchitecture():
            return (
                f"The adapter is for a {finding.architecture} model, but {finding.base} is a "
                f"{finding.base_architecture}. Use the model that it was trained on."
            )
        case companions.AdapterRefused():
            return f"llama.cpp refuses the adapter for {finding.base}: {finding.reason}."
        case companions.AdapterMisfit():
            theirs = "no such tensor" if finding.base_shape is None else dimensions(finding.base_shape)
            return (
                f"The adapter needs {finding.tensor} to be {dimensions(finding.shape)}, but "
                f"{finding.base} has {theirs}. Use the model that it was trained on."
            )
    return _of_projector(finding)


def _of_projector(finding: Finding) -> str | None:
    match finding:
        case projector.ProjectorKey():
            fault = f"it needs {finding.key} to be {finding.expected}"
        case projector.ProjectorLacksTensor():
            fault = f"the tensor {finding.tensor} is missing" if finding.tensor else "it has no tensors"
        case projector.ProjectorTensorType():
            fault = f"{finding.tensor} is {finding.type}, and it aborts on norms and biases that are not F32"
        case projector.ProjectorTensorShape():
            shape = dimensions(finding.shape)
            fault = f"{finding.tensor} is {shape}, which doesn't fit {finding.key} = {finding.width}"
        case _:
            return None
    return f"llama.cpp can't use the projector: {fault}. Convert it again."

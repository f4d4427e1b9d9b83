"""Why llama.cpp's loader refuses a model: which key disagrees with which tensor.

The loader names only the first thing that it trips over. Where a key may be to blame, it is asked again with
that key set to what the tensors imply, so that a fix is reported only if it works.
"""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.structure import missing_layers
from faultscope.integrity.rules.subject import Subject
from faultscope.layout.bitmap import layer_of, role_of
from faultscope.layout.container import Model
from faultscope.layout.container.vocabulary import TOKENS_KEY, Token
from faultscope.llamacpp.loader import Answer
from faultscope.llamacpp.log import Complaint, read_complaint, reason_in

Fix = dict[str, int]

_MAX_FIXES_TRIED = 40
_MAX_LISTED = 8
_MAX_HEADS = 1024
UnknownKind = Literal[
    "unknown_architecture", "unknown_pretokenizer", "unknown_tokenizer", "unknown_projector", "unknown_type"
]
_UNKNOWN_KINDS: dict[str, UnknownKind] = {
    "general.architecture": "unknown_architecture",
    "tokenizer.ggml.pre": "unknown_pretokenizer",
    "tokenizer.ggml.model": "unknown_tokenizer",
}
# Ollama writes the tensors and keys of these as llama.cpp does.
_LAID_OUT_ALIKE = ("llama", "gemma", "gemma2", "phi3", "qwen2", "qwen3", "command-r")
# Ollama puts an encoder's output in such a token's place, so it needs no row.
_PLACEHOLDER = re.compile(r"image|audio|video|vision|img", re.IGNORECASE)


class UnknownName(Caution, frozen=True, kw_only=True):
    kind: UnknownKind
    key: str
    value: str


class OtherRuntime(Caution, frozen=True, kw_only=True):
    """The file is laid out for a runtime other than llama.cpp, so a refusal shows nothing against it."""

    kind: str = "other_runtime"
    reason: str
    has_tokenizer: bool


class NoGraph(Caution, frozen=True, kw_only=True):
    kind: str = "no_graph"
    reason: str


class Refused(Finding, frozen=True, kw_only=True):
    """A refusal that no tensor explains."""

    kind: str = "refused_by_loader"
    reason: str
    died: bool
    fix: Fix


class WrongArchitecture(Finding, frozen=True, kw_only=True):
    kind: str = "wrong_architecture"
    architecture: str | None
    key_prefix: str


class MissingKey(Finding, frozen=True, kw_only=True):
    kind: str = "missing_key"
    key: str
    similar: str | None


class MissingTensor(Finding, frozen=True, kw_only=True):
    kind: str = "missing_tensor"
    similar: str | None


class EmptyTensors(Finding, frozen=True, kw_only=True):
    kind: str = "empty_tensor"
    n_empty: int
    names: tuple[str, ...]


class StrayTensors(Finding, frozen=True, kw_only=True):
    kind: str = "stray_tensor"
    n_stray: int
    names: tuple[str, ...]
    fix: Fix
    """Values of keys with which llama.cpp loads the file, if any were found."""


class VocabularyMismatch(Finding, frozen=True, kw_only=True):
    kind: str = "vocabulary_mismatch"
    n_tokens: int
    n_rows: int
    without_row: tuple[Token, ...]
    """The first of the tokens that have no row."""


class ShapeMismatch(Finding, frozen=True, kw_only=True):
    kind: str = "shape_mismatch"
    shape: tuple[int, ...]
    expected: tuple[int, ...]
    fix: Fix
    stored: dict[str, int | None]
    """The file's values of the keys in `fix` or, with no fix, of those that give the size expected."""


class DuplicateToken(Finding, frozen=True, kw_only=True):
    kind: str = "duplicate_token"
    tokens: tuple[Token, Token]


def refusal(subject: Subject) -> Iterator[Finding]:
    answer = subject.answer
    if answer and answer.graph_failure:
        yield NoGraph(reason=reason_in(answer.graph_failure))
    if not answer or not answer.refusal or any(missing_layers(subject)):
        return
    # No runtime can use these, whatever it makes of the rest.
    if empty := [name for name, tensor in subject.model.by_name.items() if not tensor.n_weights]:
        yield EmptyTensors(tensor=empty[0], n_empty=len(empty), names=tuple(empty[:_MAX_LISTED]))
    elif newer := [each for each in subject.model.tensors if each.type.name in subject.loader.build.lacks]:
        yield UnknownName(kind="unknown_type", key=f"the type of {newer[0].name}", value=newer[0].type.name)
    else:
        yield _explained(subject, answer, read_complaint(answer.refusal))


def _explained(subject: Subject, answer: Answer, complaint: Complaint) -> Finding:
    model, reason = subject.model, complaint.reason
    if key := complaint.unknown_key:
        if key == "general.architecture" and (prefix := _other_prefix(model)):
            return WrongArchitecture(architecture=model.architecture, key_prefix=prefix)
        return UnknownName(kind=_UNKNOWN_KINDS[key], key=key, value=str(model.get(key) or ""))
    if TOKENS_KEY not in model.metadata and "tokenizer.ggml.model" not in model.metadata:
        return OtherRuntime(reason=reason, has_tokenizer=False)
    finding = _contradiction(subject, answer, complaint)
    if _is_ollamas_own(model) and not _fails_in_ollama(model, finding):
        return OtherRuntime(reason=reason, has_tokenizer=True)
    return finding


def _contradiction(subject: Subject, answer: Answer, complaint: Complaint) -> Finding:
    model = subject.model
    if answer.died and (repeat := subject.vocabulary.first_repeat()):
        return DuplicateToken(tokens=repeat)
    if absent_key := complaint.missing_key:
        if absent_key.startswith(f"{model.architecture}.") and (prefix := _other_prefix(model)):
            return WrongArchitecture(architecture=model.architecture, key_prefix=prefix)
        return MissingKey(key=absent_key, similar=_misspelt(absent_key, model.metadata))
    if complaint.missing_tensor:
        return _missing_tensor(model, complaint.missing_tensor)
    if complaint.has_stray_tensors and (stray := _stray_tensors(subject, answer.log.wanted_tensors)):
        return stray
    if complaint.misshapen_tensor and complaint.misshapen_tensor[0] in model.by_name:
        return _wrong_shape(subject, *complaint.misshapen_tensor)
    fixes = []
    if complaint.expected_rotary_dimensions is not None:
        fixes.append({f"{model.architecture}.rope.dimension_count": complaint.expected_rotary_dimensions})
    return Refused(reason=complaint.reason, died=answer.died, fix=_first_that_loads(subject, fixes))


def _other_prefix(model: Model) -> str | None:
    """The architecture that the keys are of, if it is not the one declared."""
    if any(key.startswith(f"{model.architecture}.") for key in model.metadata):
        return None
    prefixes = (key.removesuffix(".block_count") for key in model.metadata if key.endswith(".block_count"))
    return next(prefixes, None)


def _is_ollamas_own(model: Model) -> bool:
    """Whether Ollama converted the model for its own engine, which names some things otherwise.

    Its writer sorts the keys and adds a count of parameters, and it keeps an encoder in the model's file.
    """
    keys = list(model.metadata)
    if "general.parameter_count" in keys and keys == sorted(keys):
        return True
    sections = (f"{model.architecture}.vision.", f"{model.architecture}.audio.")
    has_encoder = any(name.startswith(("v.", "a.", "mm.")) for name in model.by_name)
    return has_encoder and any(key.startswith(sections) for key in keys)


def _fails_in_ollama(model: Model, finding: Finding) -> bool:
    """Whether a refusal is more than a difference between the layouts of the two runtimes."""
    alike = [
        tensor for name, tensor in model.by_name.items() if role_of(name) == role_of(finding.tensor or "")
    ]
    is_common = model.architecture in _LAID_OUT_ALIKE
    match finding:
        case VocabularyMismatch():
            return not all(_PLACEHOLDER.search(token.text or "") for token in finding.without_row)
        case ShapeMismatch():
            return is_common or any(tensor.shape == finding.expected for tensor in alike)
        case MissingTensor():
            return is_common or (bool(alike) and layer_of(finding.tensor or "") is not None)
        case MissingKey() | DuplicateToken():
            return is_common
    return False


def _misspelt(name: str, others: Iterable[str]) -> str | None:
    """A name that differs by about one letter."""
    near = [other for other in others if other != name and abs(len(other) - len(name)) <= 3]
    return next(iter(difflib.get_close_matches(name, near, n=1, cutoff=1 - 2 / len(name))), None)


def _missing_tensor(model: Model, name: str) -> Finding:
    # The same role in another layer looks much alike, and is no misspelling.
    roles = Counter(map(role_of, model.by_name))
    lone = (
        other for other in model.by_name if roles[role_of(other)] == 1 and role_of(other) != role_of(name)
    )
    return MissingTensor(tensor=name, similar=_misspelt(name, lone))


def _stray_tensors(subject: Subject, wanted: frozenset[str]) -> Finding | None:
    model = subject.model
    stray = [name for name in model.by_name if name not in wanted]
    if not stray or not wanted:
        return None
    last_layer = max(layer_of(name) or 0 for name in model.by_name)
    return StrayTensors(
        tensor=stray[0],
        n_stray=len(stray),
        names=tuple(stray[:_MAX_LISTED]),
        fix=_first_that_loads(subject, [{f"{model.architecture}.block_count": last_layer + 1}]),
    )


def _wrong_shape(subject: Subject, name: str, expected: tuple[int, ...]) -> Finding:
    model, shape = subject.model, subject.model.by_name[name].shape
    sizes = itertools.zip_longest(expected, shape, fillvalue=1)
    differing = [(wanted, found) for wanted, found in sizes if wanted != found]
    n_tokens = len(subject.vocabulary)
    if len(differing) == 1 and differing[0][0] == n_tokens and not name.startswith("blk."):
        n_rows = differing[0][1]
        without_row = map(subject.vocabulary.token, range(n_rows, n_tokens)[:_MAX_LISTED])
        return VocabularyMismatch(
            tensor=name, n_tokens=n_tokens, n_rows=n_rows, without_row=tuple(without_row)
        )
    counts = {
        key: entry.value
        for key, entry in model.metadata.items()
        if key.startswith(f"{model.architecture}.") and type(entry.value) is int
    }
    fixes = (fix for wanted, found in differing for fix in _possible_fixes(model, counts, wanted, found))
    fix = _first_that_loads(subject, fixes)
    keys = fix or [key for key, value in counts.items() if any(value == wanted for wanted, _ in differing)]
    stored = {key: counts.get(key) for key in keys}
    return ShapeMismatch(tensor=name, shape=shape, expected=expected, fix=fix, stored=stored)


def _possible_fixes(model: Model, counts: dict[str, int], wanted: int, found: int) -> Iterator[Fix]:
    """Values of keys that might turn the size that llama.cpp wanted into the one that it found."""
    yield from ({key: found} for key, value in counts.items() if value == wanted)
    for key, value in counts.items():
        if 0 < value < wanted and wanted % value == 0 and value * found % wanted == 0:
            yield {key: value * found // wanted}
    # These have defaults, so they may be absent, and in a fused tensor their sizes add up.
    attention, n_heads = f"{model.architecture}.attention", model.hyperparameter("attention.head_count") or 0
    if 0 < n_heads <= _MAX_HEADS:
        yield from ({f"{attention}.head_count_kv": n} for n in range(1, n_heads + 1) if n_heads % n == 0)
        if found % n_heads == 0:
            keys = [f"{attention}.key_length", f"{attention}.value_length"]
            yield dict.fromkeys(keys, found // n_heads)
            yield dict.fromkeys([*keys, f"{model.architecture}.rope.dimension_count"], found // n_heads)


def _first_that_loads(subject: Subject, fixes: Iterable[Fix]) -> Fix:
    for fix in itertools.islice(fixes, _MAX_FIXES_TRIED):
        if subject.loader.loads_with(subject.model, fix, n_tokens=len(subject.vocabulary)):
            return fix
    return {}

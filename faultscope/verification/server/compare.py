"""Is a server serving this file, with its template, and does it compute what the file computes?"""

import contextlib
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec

from faultscope.base.errors import SourceError, option
from faultscope.base.files import StrPath
from faultscope.base.progress import progress_bar
from faultscope.integrity.examine import Request, check_model
from faultscope.layout.container import Model
from faultscope.layout.container.vocabulary import TokenType
from faultscope.layout.sources import as_argument
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.runtime import RefusedError
from faultscope.llamacpp.settings import Settings
from faultscope.verification.findings import DamagedFile, ServerDiffers, ServerDrifts
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.records import Discrepancy, Ledger, ServerDrift, Stage, Verification
from faultscope.verification.samples import CONVERSATIONS, TEXTS
from faultscope.verification.server.baseline import (
    VERSION,
    ServerBaseline,
    header_sha256,
    read_baseline,
    template_sha256,
)
from faultscope.verification.server.connection import Connection, ServerError
from faultscope.verification.server.llama_server import LlamaServer
from faultscope.verification.server.ollama import Ollama
from faultscope.verification.server.predictions import PROMPTS, Prediction, candidates, distance, drift
from faultscope.verification.sides import Conversation, Prompt, TemplateSide
from faultscope.verification.texts import compare_prompts, first_split

Server = LlamaServer | Ollama

MARGIN = 4
"""How many times the drift that rounding causes is still taken for rounding."""
LEAST_TOLERANCE = 5e-4
"""A GPU's half-precision sums need this much even where the file's own rounding is nothing."""

# Both servers change what a conversation with tools looks like, and always open a reply.
_CONVERSATIONS = [each for each in CONVERSATIONS if each.opens_reply and not each.tools]
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?,? \d{4}")
_MOST_FOR_A_CACHE = 0.05
_STEADY_SHARE = 0.05
"""Of the tolerance. A change of one kernel in the last layer stays below this."""


def against_server(
    model: Model, url: str, served: str | None, settings: Settings, *, recording: bool
) -> tuple[Verification, ServerBaseline | None]:
    """When `recording`, it also gives the server's baseline, if the server is healthy."""
    ledger = Ledger()
    with Connection(url) as connection:
        server = _identify(connection, model, served)
        with GgufSide(model, settings) as file:
            ledger.llama_cpp = file.build()
            _compare_identities(ledger, server, server.identity_of(model), by_baseline=False)
            _look_for_damage(ledger, model)
            answers = _ask(server, PROMPTS)
            _compare_templates(ledger, file, server)
            expected, tolerance = _expectation(file, server, answers)
            if isinstance(server, LlamaServer):
                _compare_tokens(ledger, file, server)
            else:
                _compare_token_counts(ledger, file, server, matters=drift(expected, answers) > tolerance)
        _compare_predictions(ledger, server, dict(zip(PROMPTS, expected, strict=True)), answers, tolerance)
        result = ledger.result(model.name, connection.url)
        if not recording or not result.agrees:
            return result, None
        tolerance = max(tolerance, MARGIN * drift(expected, answers))
        was_disturbed = server.may_be_disturbed()
        with ThreadPoolExecutor(server.n_at_once) as pool:
            again = list(pool.map(server.predict, reversed(PROMPTS)))[::-1]
        repeatable = drift(answers, again) < _STEADY_SHARE * tolerance / MARGIN
        return result, ServerBaseline(
            format="faultscope server baseline",
            version=VERSION,
            header_sha256=header_sha256(model),
            software=server.software,
            served=server.served,
            identity=server.identity(),
            template_sha256=template_sha256(server.template),
            tolerance=tolerance,
            repeatable=repeatable and not was_disturbed and not server.may_be_disturbed(),
            predictions=dict(zip(PROMPTS, answers, strict=True)),
        )


def against_baseline(model: Model, url: str, served: str | None, path: StrPath) -> Verification:
    """Of the model, only the header is read."""
    ledger, baseline = Ledger(), read_baseline(path, model)
    with Connection(url) as connection:
        server = _identify(connection, model, served or baseline.served)
        if server.software.split()[0] != baseline.software.split()[0]:
            raise SourceError(
                f"{path} is of {baseline.software}, and {connection.url} is {server.software}. "
                f"Make a baseline of this server with {option('record')}."
            )
        _compare_identities(ledger, server, baseline.identity, by_baseline=True)
        ledger.compared["template"] = "its text, with the baseline's"
        if template_sha256(server.template) != baseline.template_sha256:
            ledger.findings.append(Discrepancy(stage="template", kind="changed"))
        answers = _ask(server, baseline.predictions)
        _compare_predictions(
            ledger, server, baseline.predictions, answers, baseline.tolerance, by_baseline=True
        )
        if server.software == baseline.software and not ledger.findings:
            _look_for_steady_change(ledger, server, baseline, answers)
        if server.software != baseline.software:
            builds = {"expected": baseline.software, "found": server.software}
            ledger.warnings.append(_differing(server, "memory", "other_build", by_baseline=True, **builds))
        return ledger.result(model.name, connection.url)


def _look_for_steady_change(
    ledger: Ledger, server: Server, baseline: ServerBaseline, answers: Sequence[Prediction]
) -> None:
    """A flip that ruins only rare tokens moves the rest no more than rounding does, but always alike."""
    found = drift(list(baseline.predictions.values()), answers)
    if not baseline.repeatable or found < _STEADY_SHARE * baseline.tolerance:
        return
    again = []
    for prompt in baseline.predictions:
        if server.may_be_disturbed():
            return
        again.append(server.predict(prompt))
    if drift(answers, again) < found / MARGIN and not server.may_be_disturbed():
        finding = _drifting(
            server, "memory", baseline.predictions, answers, baseline.tolerance, by_baseline=True
        )
        ledger.findings.append(msgspec.structs.replace(finding, kind="steady_change"))


def _differing(server: Server, stage: Stage, kind: str, **facts: Any) -> ServerDiffers:
    return ServerDiffers(stage=stage, kind=kind, software=server.software, served=server.served, **facts)


def _drifting(
    server: Server,
    stage: Stage,
    expected: dict[str, Prediction],
    answers: Sequence[Prediction],
    tolerance: float,
    *,
    by_baseline: bool,
) -> ServerDrifts:
    pairs = zip(expected.items(), answers, strict=True)
    (prompt, ours), theirs = max(pairs, key=lambda pair: distance(pair[0][1], pair[1]))
    return ServerDrifts(
        stage=stage,
        kind="drift",
        software=server.software,
        served=server.served,
        by_baseline=by_baseline,
        drift=drift(list(expected.values()), answers),
        tolerance=tolerance,
        prompt=prompt,
        predictions=(ours, theirs),
    )


def _identify(connection: Connection, model: Model, served: str | None) -> Server:
    try:
        return LlamaServer(connection, model, served)
    except ServerError as error:
        if error.status != 404:
            raise
    try:
        return Ollama(connection, model, served)
    except ServerError as error:
        if error.status != 404:
            raise
    raise SourceError(f"{connection.url} is neither llama-server nor Ollama: it has no /props and no /api.")


def _compare_identities(ledger: Ledger, server: Server, expected: str | None, *, by_baseline: bool) -> None:
    found = server.identity()
    if found is None or expected is None:
        ledger.not_compared["file"] = "the server doesn't tell what it loaded"
        return
    ledger.compared["file"] = f"{server.software} has {server.served or 'a model'} with {found}"
    if found != expected:
        ledger.findings.append(
            _differing(server, "file", "other_file", by_baseline=by_baseline, expected=expected, found=found)
        )


def _look_for_damage(ledger: Ledger, model: Model) -> None:
    """A server that maps a damaged file agrees with it, and one that loaded it earlier is the sound one."""
    with Loader() as loader:
        findings = check_model(model.sources[0], Request(), loader).findings
    if damage := [finding for finding in findings if finding.severity == "damage"]:
        argument = as_argument(model.sources[0])
        ledger.findings.append(
            DamagedFile(stage="file", kind="damaged", tensor=damage[0].tensor, argument=argument)
        )


class _Comparable(NamedTuple):
    """A side whose prompts lack what may differ between sound sides: an opening BOS, and today's date."""

    side: TemplateSide
    bos: str

    @property
    def name(self) -> str:
        return self.side.name

    def prompts(self, conversations: Sequence[Conversation]) -> list[Prompt]:
        return [
            each._replace(text=each.text and _DATE.sub("DATE", each.text.removeprefix(self.bos)))
            for each in self.side.prompts(conversations)
        ]


def _compare_templates(ledger: Ledger, file: GgufSide, server: Server) -> None:
    template = file.template()
    if template is None:
        ledger.not_compared["template"] = "the file has none"
        return
    if template.strip() == server.template.strip():
        ledger.compared["template"] = "the server has the file's own"
        return
    bos = "".join(map(file.piece, file.special.opening))
    ours, theirs = _Comparable(file, bos), _Comparable(server, bos)
    their_prompts = theirs.prompts(_CONVERSATIONS)
    if not any(prompt.text for prompt in their_prompts):
        ledger.not_compared["template"] = f"the server shows no prompt: {their_prompts[0].refusal}"
        return
    ledger.compared["template"] = f"{len(_CONVERSATIONS)} conversations"
    difference = compare_prompts(ours, theirs, _CONVERSATIONS)
    if difference is None:
        return
    # Ollama never runs the file's template, and its own for a family seldom spell every turn alike.
    needed = _markers(file, ours.prompts(_CONVERSATIONS)) if isinstance(server, Ollama) else None
    has_markers = needed is not None and needed <= _markers(file, their_prompts)
    difference = msgspec.structs.replace(difference, software=server.software, has_markers=has_markers)
    (ledger.warnings if has_markers else ledger.findings).append(difference)


def _markers(file: GgufSide, prompts: Sequence[Prompt]) -> set[int]:
    """The control tokens of the conversations that have no system message."""
    pairs = zip(_CONVERSATIONS, prompts, strict=True)
    texts = [prompt.text or "" for each, prompt in pairs if each.messages[0]["role"] != "system"]
    tokens = {token for tokens in file.tokenize(texts) for token in tokens}
    return {token for token in tokens if file.vocabulary.type_of(token) == TokenType.CONTROL}


def _compare_tokens(ledger: Ledger, file: GgufSide, server: LlamaServer) -> None:
    ledger.compared["tokens"] = f"{len(TEXTS)} texts"
    if split := first_split(file, server, TEXTS):
        ledger.findings.append(split)


def _compare_token_counts(ledger: Ledger, file: GgufSide, server: Ollama, *, matters: bool) -> None:
    counts = {prompt: count for prompt, count in server.token_counts.items() if count}
    if not counts:
        ledger.not_compared["tokens"] = "the server doesn't show them"
        return
    ledger.compared["tokens"] = f"how many there are in {len(counts)} prompts"
    for (prompt, theirs), tokens in zip(counts.items(), file.tokenize(list(counts)), strict=True):
        if (ours := len(file.special.opening) + len(tokens)) != theirs:
            difference = _differing(
                server, "tokens", "count", by_baseline=False, text=prompt, expected=ours, found=theirs
            )
            (ledger.findings if matters else ledger.warnings).append(difference)
            return


def _ask(server: Server, prompts: Iterable[str]) -> list[Prediction]:
    prompts, answers = list(prompts), []
    with progress_bar("asking the server", total=len(prompts), unit="prompt") as bar:
        for prompt in prompts:
            answers.append(server.predict(prompt))
            bar.update()
    return answers


def _expectation(
    file: GgufSide, server: Server, answers: Sequence[Prediction]
) -> tuple[list[Prediction], float]:
    """What the file computes with the rounding that is most like the server's, and the drift allowed."""

    def predicted(unrounded: Model | None = None, **changed_settings: object) -> list[Prediction]:
        return [server.shown(each) for each in file.call(candidates, changed_settings, unrounded)]

    plain = predicted()
    tolerance = max(MARGIN * drift(plain, predicted(flash_attention=True, repack=False)), LEAST_TOLERANCE)
    if drift(plain, answers) <= tolerance:
        return plain, tolerance
    with contextlib.suppress(RefusedError):
        of_a_small_cache = MARGIN * drift(plain, predicted(flash_attention=True, kv_type="q8_0"))
        tolerance = max(tolerance, min(of_a_small_cache, _MOST_FOR_A_CACHE))
    in_floats = predicted(file.model, repack=False)
    return min(plain, in_floats, key=lambda expected: drift(expected, answers)), tolerance


def _compare_predictions(
    ledger: Ledger,
    server: Server,
    expected: dict[str, Prediction],
    answers: Sequence[Prediction],
    tolerance: float,
    *,
    by_baseline: bool = False,
) -> None:
    if not any([*expected.values(), *answers]):
        raise SourceError(
            "The server gives no probabilities for this model, which answers no prompt with text."
        )
    ledger.drift = ServerDrift(
        error=drift(list(expected.values()), answers),
        tolerance=tolerance,
        n_prompts=len(answers),
        n_identical=sum(
            bool(ours) and ours == theirs for ours, theirs in zip(expected.values(), answers, strict=True)
        ),
    )
    explained = any(finding.stage in ("file", "tokens") for finding in ledger.findings)
    stage: Stage = "logits" if explained else "memory"
    source = "the baseline" if by_baseline else "the file"
    ledger.compared[stage] = f"what it expects after {len(answers)} prompts, with {source}"
    if ledger.drift.parts:
        ledger.findings.append(
            _drifting(server, stage, expected, answers, tolerance, by_baseline=by_baseline)
        )

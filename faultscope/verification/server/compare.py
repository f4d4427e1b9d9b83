"""Is a server serving this file, with its template, and does it compute what the file computes?"""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from faultscope.base.errors import SourceError, option
from faultscope.base.files import StrPath
from faultscope.base.progress import progress_bar
from faultscope.base.system import system
from faultscope.integrity.examine import Request, check_model
from faultscope.layout.container import Model
from faultscope.layout.container.vocabulary import TokenType
from faultscope.layout.sources import as_argument
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.runtime import RefusedError
from faultscope.llamacpp.settings import Settings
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
from faultscope.verification.texts import compare_prompts, shortest_split, split_finding, splits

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
_N_SHOWN = 3


def against_server(
    model: Model, url: str, served: str | None, settings: Settings, *, recording: bool
) -> tuple[Verification, ServerBaseline | None]:
    """When `recording`, it also gives the server's baseline, if the server is healthy."""
    ledger = Ledger()
    with Connection(url) as connection:
        server = _identify(connection, model, served)
        with GgufSide(model, settings) as file:
            ledger.llama_cpp = file.build()
            _compare_identities(ledger, server, server.identity_of(model), "the file")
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
        _compare_identities(ledger, server, baseline.identity, "the baseline")
        ledger.compared["template"] = "its text, with the baseline's"
        if template_sha256(server.template) != baseline.template_sha256:
            message = "The server has another chat template than when the baseline was recorded."
            advice = "If that is meant, record a new baseline."
            ledger.findings.append(
                Discrepancy(stage="template", kind="changed", message=message, advice=advice)
            )
        answers = _ask(server, baseline.predictions)
        _compare_predictions(
            ledger, server, baseline.predictions, answers, baseline.tolerance, "the baseline"
        )
        if server.software == baseline.software and not ledger.findings:
            _look_for_steady_change(ledger, server, baseline, answers)
        if server.software != baseline.software:
            message = f"The baseline is of {baseline.software}, and the server is now {server.software}."
            advice = "Record a new baseline."
            ledger.warnings.append(
                Discrepancy(stage="memory", kind="other_build", message=message, advice=advice)
            )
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
        ledger.findings.append(
            Discrepancy(
                stage="memory",
                kind="steady_change",
                message="The server no longer computes what it did when it was recorded. The drift of "
                f"{found:.2g} is small, but it is the same each time, so other requests don't explain it.",
                advice=f"{server.restart_advice} If its options or its hardware were changed on purpose, "
                "record a new baseline instead.",
            )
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


def _compare_identities(ledger: Ledger, server: Server, expected: str | None, source: str) -> None:
    found = server.identity()
    if found is None or expected is None:
        ledger.not_compared["file"] = "the server doesn't tell what it loaded"
        return
    ledger.compared["file"] = f"{server.software} has {server.served or 'a model'} with {found}"
    if found != expected:
        ledger.findings.append(
            Discrepancy(
                stage="file",
                kind="other_file",
                message=f"The server is serving another file than {source} describes.",
                details=(f"{source}: {expected}", f"the server: {found}"),
                advice=server.other_file_advice,
            )
        )


def _look_for_damage(ledger: Ledger, model: Model) -> None:
    """A server that maps a damaged file agrees with it, and one that loaded it earlier is the sound one."""
    with Loader() as loader:
        findings = check_model(model.sources[0], Request(), loader).findings
    if damage := [finding for finding in findings if finding.severity == "damage"]:
        check = system.command_line(["faultscope", "check", as_argument(model.sources[0])])
        ledger.findings.append(
            Discrepancy(
                stage="file",
                kind="damaged",
                tensor=damage[0].tensor,
                message="The file itself is damaged, so a server that loads it will be too.",
                advice=f"Mend it before any restart: `{check}` says where and how.",
            )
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
    if isinstance(server, Ollama) and _markers(file, ours.prompts(_CONVERSATIONS)) <= _markers(
        file, their_prompts
    ):
        advice = "Ollama uses a template of its own, which has all of the file's markers."
        ledger.warnings.append(msgspec.structs.replace(difference, advice=advice))
    else:
        ledger.findings.append(msgspec.structs.replace(difference, advice=server.other_template_advice))


def _markers(file: GgufSide, prompts: Sequence[Prompt]) -> set[int]:
    """The control tokens of the conversations that have no system message."""
    pairs = zip(_CONVERSATIONS, prompts, strict=True)
    texts = [prompt.text or "" for each, prompt in pairs if each.messages[0]["role"] != "system"]
    tokens = {token for tokens in file.tokenize(texts) for token in tokens}
    return {token for token in tokens if file.vocabulary.type_of(token) == TokenType.CONTROL}


def _compare_tokens(ledger: Ledger, file: GgufSide, server: LlamaServer) -> None:
    ledger.compared["tokens"] = f"{len(TEXTS)} texts"
    if split := next(splits(file, server, TEXTS), None):
        ledger.findings.append(split_finding(file, server, shortest_split(file, server, split), file.piece))


def _compare_token_counts(ledger: Ledger, file: GgufSide, server: Ollama, *, matters: bool) -> None:
    counts = {prompt: count for prompt, count in server.token_counts.items() if count}
    if not counts:
        ledger.not_compared["tokens"] = "the server doesn't show them"
        return
    ledger.compared["tokens"] = f"how many there are in {len(counts)} prompts"
    for (prompt, theirs), tokens in zip(counts.items(), file.tokenize(list(counts)), strict=True):
        if (ours := len(file.special.opening) + len(tokens)) != theirs:
            difference = Discrepancy(
                stage="tokens",
                kind="count",
                text=prompt,
                message=f"llama.cpp makes {ours} tokens of {prompt!r}, and the server makes {theirs}.",
                advice="Ollama has tokenizers of its own, which may take a missing key otherwise.",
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
    source: str = "the file",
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
    ledger.compared[stage] = f"what it expects after {len(answers)} prompts, with {source}"
    if not ledger.drift.parts:
        return
    pairs = zip(expected.items(), answers, strict=True)
    (prompt, ours), theirs = max(pairs, key=lambda pair: distance(pair[0][1], pair[1]))
    message = f"The server doesn't compute what {source} does"
    if source == "the baseline":
        message = "The server no longer computes what it did when it was recorded"
    elif not explained:
        message = "The file shows no damage, but the server doesn't compute what it computes"
    ledger.findings.append(
        Discrepancy(
            stage=stage,
            kind="drift",
            message=f"{message}: the drift is {ledger.drift.error:.2g}, "
            f"and rounding explains {tolerance:.2g}.",
            details=(
                f"after {prompt!r}",
                f"{source}: {_likeliest(ours)}",
                f"the server: {_likeliest(theirs)}",
            ),
            advice=None
            if explained
            else f"{server.restart_advice} If that doesn't help, check its own copy of the file, and whether "
            "it applies an adapter or quantizes its cache.",
        )
    )


def _likeliest(prediction: Prediction) -> str:
    if not all(map(math.isfinite, prediction.values())):
        return "numbers that are not finite"
    shown = list(prediction.items())[:_N_SHOWN]
    return ", ".join(f"{name!r} {probability:.3f}" for name, probability in shown) or "no text"

"""Is a server serving this file, with its template, and does it compute what the file computes?"""

import contextlib
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.structs import replace

from faultscope.base.errors import SourceError, option
from faultscope.base.files import StrPath
from faultscope.base.progress import progress_bar
from faultscope.integrity.examine import Request, check_model
from faultscope.layout.container import Model
from faultscope.layout.container.chat_template import Prompt
from faultscope.layout.container.vocabulary import TokenType
from faultscope.layout.sources import as_argument
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.runtime import RefusedError
from faultscope.llamacpp.settings import Settings
from faultscope.verification.findings import DamagedFile, ServerDiffers, ServerDrifts
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.records import Discrepancy, ServerDrift, Stage, Verification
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
from faultscope.verification.sides import Conversation
from faultscope.verification.texts import compare_prompts, first_split

Server = LlamaServer | Ollama
F = TypeVar("F", bound=ServerDiffers)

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


class _Examination:
    """A server that is held against a file, or `by_baseline` against what it answered earlier."""

    def __init__(
        self, connection: Connection, model: Model, served: str | None, *, by_baseline: bool
    ) -> None:
        self.server = _identify(connection, model, served)
        self.result = Verification(model=model.name, against=connection.url)
        self._by_baseline = by_baseline

    def finding(self, record: type[F], stage: Stage, kind: str, **facts: Any) -> F:
        software, served = self.server.software, self.server.served
        return record(
            stage=stage, kind=kind, software=software, served=served, by_baseline=self._by_baseline, **facts
        )

    def compare_identities(self, expected: str | None) -> None:
        server, result, found = self.server, self.result, self.server.identity()
        if found is None or expected is None:
            result.not_compared["file"] = "the server doesn't tell what it loaded"
            return
        result.compared["file"] = f"{server.software} has {server.served or 'a model'} with {found}"
        if found != expected:
            result.findings.append(
                self.finding(ServerDiffers, "file", "other_file", expected=expected, found=found)
            )

    def compare_predictions(
        self, expected: dict[str, Prediction], answers: Sequence[Prediction], tolerance: float
    ) -> ServerDrifts:
        """Returns the finding that their drift makes, which is noted only if it passes the tolerance."""
        result, ours = self.result, list(expected.values())
        if not any([*ours, *answers]):
            raise SourceError(
                "The server gives no probabilities for this model, which answers no prompt with text."
            )
        pairs = dict(zip(expected, zip(ours, answers, strict=True), strict=True))
        result.drift = ServerDrift(
            error=drift(ours, answers),
            tolerance=tolerance,
            n_prompts=len(answers),
            n_identical=sum(bool(one) and one == other for one, other in pairs.values()),
        )
        explained = any(finding.stage in ("file", "tokens") for finding in result.findings)
        stage: Stage = "logits" if explained else "memory"
        source = "the baseline" if self._by_baseline else "the file"
        result.compared[stage] = f"what it expects after {len(answers)} prompts, with {source}"
        furthest = max(pairs, key=lambda prompt: distance(*pairs[prompt]))
        drifting = self.finding(
            ServerDrifts,
            stage,
            "drift",
            drift=result.drift.error,
            tolerance=tolerance,
            prompt=furthest,
            predictions=pairs[furthest],
        )
        if result.drift.parts:
            result.findings.append(drifting)
        return drifting


def against_server(
    model: Model, url: str, served: str | None, settings: Settings, *, recording: bool
) -> tuple[Verification, ServerBaseline | None]:
    """When `recording`, it also gives the server's baseline, if the server is healthy."""
    with Connection(url) as connection:
        examination = _Examination(connection, model, served, by_baseline=False)
        server, result = examination.server, examination.result
        with GgufSide(model, settings) as file:
            result.llama_cpp = file.build
            examination.compare_identities(server.identity_of(model))
            _look_for_damage(result, model)
            answers = _ask(server, PROMPTS)
            _compare_templates(result, file, server)
            expected, tolerance = _expectation(file, server, answers)
            if isinstance(server, LlamaServer):
                _compare_tokens(result, file, server)
            else:
                matters = drift(expected, answers) > tolerance
                _compare_token_counts(examination, file, server.token_counts, matters=matters)
        examination.compare_predictions(dict(zip(PROMPTS, expected, strict=True)), answers, tolerance)
        if not recording or result.findings:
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
    baseline = read_baseline(path, model)
    with Connection(url) as connection:
        examination = _Examination(connection, model, served or baseline.served, by_baseline=True)
        server, result = examination.server, examination.result
        if server.software.split()[0] != baseline.software.split()[0]:
            raise SourceError(
                f"{path} is of {baseline.software}, and {connection.url} is {server.software}. "
                f"Make a baseline of this server with {option('record')}."
            )
        examination.compare_identities(baseline.identity)
        result.compared["template"] = "its text, with the baseline's"
        if template_sha256(server.template) != baseline.template_sha256:
            result.findings.append(Discrepancy(stage="template", kind="changed"))
        answers = _ask(server, baseline.predictions)
        drifting = examination.compare_predictions(baseline.predictions, answers, baseline.tolerance)
        if server.software != baseline.software:
            builds = {"expected": baseline.software, "found": server.software}
            result.warnings.append(examination.finding(ServerDiffers, "memory", "other_build", **builds))
        elif not result.findings and _is_steady(drifting.drift, server, baseline, answers):
            result.findings.append(replace(drifting, kind="steady_change"))
        return result


def _is_steady(
    change: float, server: Server, baseline: ServerBaseline, answers: Sequence[Prediction]
) -> bool:
    """A flip that ruins only rare tokens moves the rest no more than rounding does, but always alike."""
    if not baseline.repeatable or change < _STEADY_SHARE * baseline.tolerance:
        return False
    again = []
    for prompt in baseline.predictions:
        if server.may_be_disturbed():
            return False
        again.append(server.predict(prompt))
    return drift(answers, again) < change / MARGIN and not server.may_be_disturbed()


def _identify(connection: Connection, model: Model, served: str | None) -> Server:
    for kind in (LlamaServer, Ollama):
        try:
            return kind(connection, model, served)
        except ServerError as error:
            if error.status != 404:
                raise
    raise SourceError(f"{connection.url} is neither llama-server nor Ollama: it has no /props and no /api.")


def _look_for_damage(result: Verification, model: Model) -> None:
    """A server that maps a damaged file agrees with it, and one that loaded it earlier is the sound one."""
    with Loader() as loader:
        findings = check_model(model.sources[0], Request(), loader).findings
    if damage := [finding for finding in findings if finding.severity == "damage"]:
        argument = as_argument(model.sources[0])
        result.findings.append(
            DamagedFile(stage="file", kind="damaged", tensor=damage[0].tensor, argument=argument)
        )


def _served_prompt(server: Server, conversation: Conversation) -> Prompt:
    try:
        return Prompt(server.spell(conversation))
    except ServerError as error:
        return Prompt(None, f"it answers '{error.reason}'")


def _comparable(prompt: Prompt, bos: str) -> Prompt:
    """Without what may differ between sound sides: an opening BOS, and today's date."""
    return prompt._replace(text=prompt.text and _DATE.sub("DATE", prompt.text.removeprefix(bos)))


def _compare_templates(result: Verification, file: GgufSide, server: Server) -> None:
    template = file.template()
    if template is None:
        result.not_compared["template"] = "the file has none"
        return
    if template.strip() == server.template.strip():
        result.compared["template"] = "the server has the file's own"
        return
    bos = "".join(map(file.piece, file.special.opening))
    theirs = [_comparable(_served_prompt(server, each), bos) for each in _CONVERSATIONS]
    if not any(prompt.text for prompt in theirs):
        result.not_compared["template"] = f"the server shows no prompt: {theirs[0].refusal}"
        return
    result.compared["template"] = f"{len(_CONVERSATIONS)} conversations"
    ours = [_comparable(file.prompt(each), bos) for each in _CONVERSATIONS]
    difference = compare_prompts(_CONVERSATIONS, ours, theirs, server.name)
    if difference is None:
        return
    # Ollama never runs the file's template, and its own for a family seldom spell every turn alike.
    has_markers = isinstance(server, Ollama) and _markers(file, ours) <= _markers(file, theirs)
    difference = replace(difference, software=server.software, has_markers=has_markers)
    (result.warnings if has_markers else result.findings).append(difference)


def _markers(file: GgufSide, prompts: Sequence[Prompt]) -> set[int]:
    """The control tokens of the conversations that have no system message."""
    pairs = zip(_CONVERSATIONS, prompts, strict=True)
    texts = [prompt.text or "" for each, prompt in pairs if each.messages[0]["role"] != "system"]
    tokens = {token for tokens in file.tokenize(texts) for token in tokens}
    return {token for token in tokens if file.vocabulary.type_of(token) == TokenType.CONTROL}


def _compare_tokens(result: Verification, file: GgufSide, server: LlamaServer) -> None:
    result.compared["tokens"] = f"{len(TEXTS)} texts"
    if split := first_split(file, server, TEXTS):
        result.findings.append(split)


def _compare_token_counts(
    examination: _Examination, file: GgufSide, counts: dict[str, int], *, matters: bool
) -> None:
    result = examination.result
    if not counts:
        result.not_compared["tokens"] = "the server doesn't show them"
        return
    result.compared["tokens"] = f"how many there are in {len(counts)} prompts"
    for (prompt, theirs), tokens in zip(counts.items(), file.tokenize(list(counts)), strict=True):
        if (ours := len(file.special.opening) + len(tokens)) != theirs:
            difference = examination.finding(
                ServerDiffers, "tokens", "count", text=prompt, expected=ours, found=theirs
            )
            (result.findings if matters else result.warnings).append(difference)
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

    def predicted(in_floats: bool = False, **changed_settings: object) -> list[Prediction]:
        return [server.shown(each) for each in file.call(candidates, changed_settings, in_floats)]

    plain = predicted()
    tolerance = max(MARGIN * drift(plain, predicted(flash_attention=True, repack=False)), LEAST_TOLERANCE)
    if drift(plain, answers) <= tolerance:
        return plain, tolerance
    with contextlib.suppress(RefusedError):
        of_a_small_cache = MARGIN * drift(plain, predicted(flash_attention=True, kv_type="q8_0"))
        tolerance = max(tolerance, min(of_a_small_cache, _MOST_FOR_A_CACHE))
    unrounded = predicted(in_floats=True, repack=False)
    return min(plain, unrounded, key=lambda expected: drift(expected, answers)), tolerance

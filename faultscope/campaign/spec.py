"""What a campaign is asked to do: a TOML file, a command line, or one on top of the other."""

import difflib
import math
import re
import tomllib
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from faultscope.base.arguments import as_list, as_names, as_numbers
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, expanded, read_text
from faultscope.base.paths import shared_path
from faultscope.engine.built_in_defences import parse_defences
from faultscope.engine.metrics.built_in import require_built_in
from faultscope.engine.types import DEFAULT_TOKENS, Probe, make_probe
from faultscope.faults import parse_fault_model
from faultscope.faults.running import bit_level_model
from faultscope.layout.bitmap import Selection
from faultscope.layout.bitmap.selectors import selected_values
from faultscope.layout.container import Model
from faultscope.layout.quants import BitClass
from faultscope.layout.quants.labels import label_by_name
from faultscope.llamacpp.settings import Settings, uses_flash_attention
from faultscope.tasks import DEFAULT, optional_tasks

DEFAULT_TRIALS = 1_000
PRECISION_TRIALS = 20_000
MAX_TRIALS = 10_000_000
MAX_WORKERS = 1 << 10
MAX_GENERATED_TOKENS = 1 << 10
SAMPLINGS = ("stratified", "uniform")
GROUPINGS = ("layer", "role", "tensor", "bit")
PLACES = ("weights", "activation", "kv", "key", "value")
PROMPTS = ("The three largest cities in the world are", "To make bread, first", "def fibonacci(n):")


class SpecKey(str):
    """A dotted key of a spec, as a part of an error."""


class SpecError(InputError):
    """A spec that can't be run. Its keys are kept apart, so that one set by an option can be called that."""

    def __str__(self) -> str:
        return self.worded({})

    def worded(self, names: Mapping[str, str]) -> str:
        return "".join(names.get(part, part) if isinstance(part, SpecKey) else part for part in self.args)


_MODEL, _SWEEP = SpecKey("faults.model"), SpecKey("faults.sweep")


class _Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def _set(self, key: str, value: object) -> None:
        msgspec.structs.force_setattr(self, key, value)


def require_between(key: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise SpecError(SpecKey(key), f" must be from {least:,} to {most:,}, not {value:,}.")


def require_positive(key: str, value: float | None, *, above: float = 0) -> None:
    if value is not None and not above < value < math.inf:
        raise SpecError(SpecKey(key), f" must be a number above {above:g}, not {value:g}.")


def _require_among(key: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        listed = " or ".join(choices) if len(choices) == 2 else f"one of {', '.join(choices)}"
        raise SpecError(SpecKey(key), f" must be {listed}, not {value!r}.")


class ZooEntry(_Table, frozen=True):
    name: str
    quants: tuple[str, ...]

    def __post_init__(self) -> None:
        if not self.quants:
            raise SpecError(
                SpecKey("zoo.quants"), f' names no format for {self.name}. Write, say, quants = ["Q4_0"].'
            )
        try:
            self._set("quants", tuple(label_by_name(quant).name for quant in self.quants))
        except InputError as error:
            raise SpecError(SpecKey("zoo.quants"), f": {error}") from None


class ProbeSpec(_Table, frozen=True):
    text: str | None = None
    """A file's name. None is the built-in passage."""
    tokens: int = DEFAULT_TOKENS
    windows: int = 1
    passage: str | None = None
    """The text itself, in place of a file's name. Results files and reports have it empty."""
    allow_short: bool = False
    """A text with fewer tokens is then used whole. A spec that leaves out `tokens` gets this."""
    tasks: str | None = None
    """A file's name, or `default`."""
    chat: bool = False

    def load(self) -> Probe:
        probe = make_probe(text=self.text, passage=self.passage, tokens=self.tokens, windows=self.windows)
        tasks = optional_tasks(self.tasks, chat=self.chat)
        return msgspec.structs.replace(probe, allow_short=self.allow_short, tasks=tasks)


class FaultSpec(_Table, frozen=True):
    model: str = "flip"
    only: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()
    sweep: tuple[float, ...] = ()
    """Bit-error rates."""
    types: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    field_bits: tuple[int, ...] = ()
    at: str = "weights"
    models: tuple[str, ...] = ()
    """In place of `model`, where a campaign has several fault models: the built-in ones among them."""

    def __post_init__(self) -> None:
        try:
            model, several = parse_fault_model(self.model), list(map(parse_fault_model, self.models))
        except InputError as error:
            raise SpecError(_MODEL, f": {error}") from None
        self._set("model", str(model))
        self._set("models", tuple(map(str, several)))
        self._set("only", tuple(sorted({name.lower() for name in self.only})))
        self._set("types", tuple(name.upper() for name in self.types))
        for key in ("tensors", "roles", "layers", "sweep", "types", "fields", "field_bits"):
            self._set(key, tuple(sorted(set(getattr(self, key)))))
        if unknown := set(self.only) - set(BitClass):
            raise SpecError(SpecKey("faults.only"), f" takes {', '.join(BitClass)}, not {min(unknown)!r}.")
        if not all(0 < rate <= 1 for rate in self.sweep):
            raise SpecError(_SWEEP, " takes bit-error rates above 0 and at most 1, such as 1e-7.")
        if self.sweep and not model.has_site:
            raise SpecError(_SWEEP, " brings its own error rates. Leave ", _MODEL, " out.")
        self._set("at", self.at.lower())
        _require_among("faults.at", self.at, PLACES)
        if not self.in_file:
            for name in (self.model, *self.models):
                bit_level_model(name)

    @property
    def in_file(self) -> bool:
        """Whether the faults lie in the file, so that defences of the file and rates per device apply."""
        return self.at == "weights"

    @property
    def selection(self) -> Selection:
        return Selection(
            tensors=self.tensors,
            roles=self.roles,
            layers=self.layers,
            classes=self.only,
            types=self.types,
            fields=self.fields,
            field_bits=self.field_bits,
        )

    @property
    def error_rates(self) -> tuple[float, ...]:
        """The bit-error rates to run at. There are none when faults strike at a site."""
        model = parse_fault_model(self.model)
        return self.sweep if model.has_site else model.arguments


class GenerationSpec(_Table, frozen=True):
    prompts: tuple[str, ...] = PROMPTS
    tokens: int = 32

    def __post_init__(self) -> None:
        require_between("generation.tokens", self.tokens, 1, MAX_GENERATED_TOKENS)
        if not self.prompts or not all(self.prompts):
            raise SpecError(
                SpecKey("generation.prompts"), " must hold at least one prompt, and no empty one."
            )


class FunctionNames(_Table, frozen=True):
    """A user's functions. Their code is never stored, so they are passed again to resume."""

    fault_model: str | None = None
    metrics: tuple[str, ...] = ()
    defences: tuple[str, ...] = ()
    fault_models: tuple[str, ...] = ()
    """In place of `fault_model`, where a campaign has several fault models."""


class Spec(_Table, frozen=True):
    models: tuple[str, ...] = ()
    zoo: tuple[ZooEntry, ...] = ()
    trials: int | None = None
    precision: float | None = None
    seed: int = 0
    sampling: str = "stratified"
    risk: bool | None = None
    """None uses risk scores where they pay: for single flips, with a precision to reach."""
    defences: bool = True
    upset_rate: float | None = None
    """In FIT per Mbit: upsets in 10^9 hours among 10^6 bits."""
    workers: int | None = None
    probe: ProbeSpec = msgspec.field(default_factory=ProbeSpec)
    faults: FaultSpec = msgspec.field(default_factory=FaultSpec)
    engine: Settings = msgspec.field(default_factory=Settings)
    generation: GenerationSpec | None = None
    by: str | None = None
    screens: bool | None = None
    """None uses a census and screens wherever they apply."""
    coefficients: str | None = None
    metrics: tuple[str, ...] = ()
    """The built-in ones."""
    functions: FunctionNames = msgspec.field(default_factory=FunctionNames)
    defend: str | None = None
    """The built-in defences that correct, such as `ecc,range:2`."""

    def __post_init__(self) -> None:
        if not self.models and not self.zoo:
            raise InputError('No model is named. Write models = ["model.gguf"], or add a [[zoo]] table.')
        if len(self.faults.models) == len(self.fault_names) == 1:
            self._set("faults", msgspec.structs.replace(self.faults, model=self.fault_names[0], models=()))
        require_between("trials", self.trials, 1, MAX_TRIALS)
        require_between("seed", self.seed, 0, 2**63 - 1)
        require_between("engine.lanes", self.engine.lanes, 1, 2**31 - 1)
        require_between("workers", self.workers, 1, MAX_WORKERS)
        require_positive("upset_rate", self.upset_rate)
        if self.precision is not None and not 0 < self.precision <= 1:
            raise SpecError(
                SpecKey("precision"), f" must be above 0 and at most 1, such as 0.1, not {self.precision:g}."
            )
        self._set("sampling", self.sampling.lower())
        self._set("by", self.by and self.by.lower())
        _require_among("sampling", self.sampling, SAMPLINGS)
        _require_among("by", self.by, GROUPINGS)
        for key in ("risk", "by"):
            if getattr(self, key) and (self.sampling == "uniform" or self.faults.error_rates):
                raise SpecError(
                    SpecKey(key), " makes strata, which uniform sampling and error rates lack. Leave it out."
                )
        if self.precision and len(self.faults.sweep) > 1:
            raise InputError("A sweep has no single rate for precision to apply to. Give trials instead.")
        if self.screens and not self._can_screen:
            raise SpecError(
                SpecKey("screens"),
                " need a precision, single flips, risk scores and stratified sampling without by. "
                "Leave screens out.",
            )
        if self.functions.fault_model and (self.faults.model != "flip" or self.faults.models):
            raise SpecError("A function is the fault model here, so leave out ", _MODEL, ".")
        if not all(parse_fault_model(name).has_site for name in self.faults.models):
            raise SpecError(_MODEL, " can't have ber among several. Give error rates as ", _SWEEP, ".")
        if twice := [name for name in self.fault_names if self.fault_names.count(name) > 1]:
            raise SpecError(_MODEL, f" names {twice[0]} twice. Give each fault model once, by its own name.")
        if self.coefficients and not self.uses_risk:
            raise SpecError(
                SpecKey("coefficients"),
                " are for risk scores, which this campaign doesn't use. Set risk = true, or give --risk.",
            )
        for name in self.metrics:
            require_built_in(name)
        self._set("defend", ",".join(map(str, parse_defences(self.defend))) or None)
        if not self.faults.in_file:
            self._require_running_options()

    def _require_running_options(self) -> None:
        for_the_file = {
            "faults.sweep": self.faults.sweep,
            "risk": self.risk,
            "coefficients": self.coefficients,
            "upset_rate": self.upset_rate,
            "generation": self.generation,
        }
        for name, given in for_the_file.items():
            if given:
                at = SpecKey("faults.at")
                raise SpecError(
                    SpecKey(name), " is for faults in the file, and ", at, f" is {self.faults.at}."
                )

    @property
    def fault_names(self) -> tuple[str, ...]:
        """Its fault models. Each strikes every model, at the same places."""
        several = (*self.faults.models, *self.functions.fault_models)
        return several or (self.functions.fault_model or self.faults.model,)

    def under(self, fault: str | None) -> "Spec":
        """The part of the campaign that has one of its several fault models, or for None all of it."""
        if fault is None:
            return self
        function = fault if fault in self.functions.fault_models else None
        return msgspec.structs.replace(
            self,
            faults=msgspec.structs.replace(self.faults, model="flip" if function else fault, models=()),
            functions=msgspec.structs.replace(self.functions, fault_model=function, fault_models=()),
            # The parts must draw alike, so flips get nothing that the other fault models don't.
            risk=self.uses_risk,
            screens=False,
        )

    def without_passage(self) -> "Spec":
        """The spec as it is stored and shown: without the user's text, or the folder of their build."""
        probe = msgspec.structs.replace(self.probe, passage=self.probe.passage and "")
        engine = msgspec.structs.replace(self.engine, llama_cpp=None)
        return msgspec.structs.replace(self, probe=probe, engine=engine)

    def without_folders(self) -> "Spec":
        """The spec as reports and plans show it, which are shared: with names in place of absolute paths."""
        paths = (self.probe.text, self.probe.tasks, self.coefficients)
        text, tasks, coefficients = (path and shared_path(path) for path in paths)
        probe = msgspec.structs.replace(self.probe, text=text, tasks=tasks)
        models = tuple(map(shared_path, self.models))
        return msgspec.structs.replace(self, models=models, probe=probe, coefficients=coefficients)

    @property
    def has_own_probe(self) -> bool:
        return self.probe.text is not None or self.probe.passage is not None

    @property
    def holds_users_text(self) -> bool:
        own_prompts = self.generation is not None and self.generation.prompts != PROMPTS
        return self.has_own_probe or own_prompts or self.probe.tasks not in (None, DEFAULT)

    @property
    def strikes_tasks(self) -> bool:
        """Whether each trial is judged on one task's item, and not on the probe."""
        return not self.faults.in_file and self.probe.tasks is not None

    @property
    def budget(self) -> int:
        """The most trials that a model gets."""
        return self.trials or (PRECISION_TRIALS if self.precision else DEFAULT_TRIALS)

    @property
    def uses_risk(self) -> bool:
        pays = bool(self.precision) and self.sampling == "stratified" and self.single_flips
        return pays if self.risk is None else self.risk

    @property
    def single_flips(self) -> bool:
        """Whether each fault is one flipped bit of the file."""
        flips = self.fault_names == ("flip",) and not (self.faults.sweep or self.functions.fault_model)
        return flips and self.faults.in_file

    @property
    def is_deterministic(self) -> bool:
        """Whether the place that is drawn fixes the fault."""
        drawn_at_random = parse_fault_model(self.faults.model).is_random or self.functions.fault_model
        return not (drawn_at_random or self.faults.sweep)

    @property
    def _can_screen(self) -> bool:
        return bool(self.precision) and self.single_flips and self.uses_risk and not self.by

    @property
    def uses_screens(self) -> bool:
        return self._can_screen if self.screens is None else self.screens


def has_costly_passes(model: Model, settings: Settings) -> bool:
    return model.is_large and not settings.gpu_layers


_SECTIONS: dict[str, type[msgspec.Struct]] = {
    "zoo": ZooEntry,
    "probe": ProbeSpec,
    "faults": FaultSpec,
    "engine": Settings,
    "generation": GenerationSpec,
    "functions": FunctionNames,
}
_NAME_LISTS = ("only", "tensors", "roles", "types", "fields", "metrics", "quants")
_NUMBER_LISTS = ("layers", "field_bits")


def read_table(path: StrPath) -> dict[str, Any]:
    """A spec file as plain data, with the names of its other files made relative to where we are."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        escape = any(word in str(error).lower() for word in ("escape", "hex value"))
        hint = " Put a path with backslashes in 'single quotes'." if escape else ""
        # Quoted, a no-break space or a curly quote from an editor shows.
        line = re.search(r"at line (\d+)", str(error))
        found = " in " + ascii(text.split("\n")[int(line[1]) - 1][:100]) if line else ""
        raise InputError(f"{path} is not valid TOML: {error}{found}.{hint}") from None
    if "functions" in table:
        raise InputError(f"{path}: a spec can't hold functions. Pass them to `campaign_run` in Python.")
    probe, folder = table.get("probe"), expanded(path).parent
    for section, key in ((probe, "text"), (probe, "tasks"), (table, "coefficients")):
        name = section.get(key) if isinstance(section, dict) else None
        if section and isinstance(name, str) and (key, name) != ("tasks", DEFAULT):
            section[key] = str(folder / expanded(name))
    return table


def make_spec(
    table: Mapping[str, Any],
    overrides: Mapping[str, Any],
    *,
    origin: str | None = None,
    typed_as: Mapping[str, str] | None = None,
) -> Spec:
    """Check a spec. `overrides` has dotted keys, such as `probe.tokens`; None leaves a key as it is.

    A message about an override calls it as it was `typed_as`.
    """
    given: dict[str, Any] = {}
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        if value is not None:
            (given.setdefault(section, {}) if section else given)[name] = value
    names = {
        key: typed
        for key, typed in (typed_as or {}).items()
        if overrides.get(key, overrides.get(f"{key}s")) is not None or not origin
    }
    try:
        spec = msgspec.convert(_merged(_tidied(table, Spec, "", {}), _tidied(given, Spec, "", names)), Spec)
        msgspec.json.encode(spec)
        return spec
    except UnicodeEncodeError as error:
        message = f"{error.object!r} is not UTF-8, so it can't be stored. Write it in UTF-8."
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        key = place.rstrip("`")
        message = f"{names.get(key, key)}: {problem.replace('`object', '`table').replace(' | null', '')}."
    except InputError as error:
        message = error.worded(names) if isinstance(error, SpecError) else str(error)
    raise InputError(f"{origin}: {message}" if origin else message)


def _merged(table: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = {"probe": {}, "engine": {}, **table, **overrides}
    if isinstance(table.get("faults"), dict) and overrides.get("faults", {}).keys() & {"model", "models"}:
        table["faults"] = {key: own for key, own in table["faults"].items() if key not in ("model", "models")}
    for section in _SECTIONS.keys() & table.keys() & overrides.keys():
        own = table[section]
        merged[section] = own | overrides[section] if isinstance(own, dict) else own
    if (
        isinstance(faults := merged.get("faults"), dict)
        and faults.get("models")
        and faults.get("model", "flip") != "flip"
    ):
        raise InputError("faults.model and faults.models are one key. Give it once.")
    if isinstance(probe := merged["probe"], dict):
        # An option that gives the text replaces the spec's, whichever way each gives it.
        for key, other in (("text", "passage"), ("passage", "text")):
            if key in overrides.get("probe", {}) and other not in overrides["probe"]:
                probe.pop(other, None)
        probe.setdefault("allow_short", "tokens" not in probe)
    if isinstance(engine := merged["engine"], dict):
        if engine.get("llama_cpp"):
            # Specs are passed around, and one must not be able to load a library.
            raise InputError(f"A spec can't name a build of llama.cpp. Pass {option('llama_cpp')}.")
        # A stored spec that lacks the key was run without lanes. One that is given leaves the choice to us.
        engine.setdefault("lanes", None)
        engine.setdefault("flash_attention", uses_flash_attention(str(engine.get("kv_type")), None))
    return merged


def _tidied(table: Any, shape: type[msgspec.Struct], prefix: str, names: Mapping[str, str]) -> Any:
    """Name the allowed keys beside an unknown one, and take a list under its singular name too."""
    if isinstance(table, list):
        return [_tidied(item, shape, prefix, names) for item in table]
    if not isinstance(table, Mapping):
        return table
    types = {field.name: field.type for field in msgspec.structs.fields(shape)}
    lists = {key for key, hint in types.items() if typing.get_origin(hint) is tuple}
    tidy = {}
    for given, value in table.items():
        if shape is FaultSpec and given == "model" and isinstance(value, list):
            given = "models"
        if shape is Spec and given == "defend" and isinstance(value, list | tuple):
            value = ",".join(map(str, value)) or None
        key = f"{given}s" if f"{given}s" in lists and given not in types else given
        if key not in types:
            raise InputError(
                f"{prefix}{key} is not a key.{_hint(key, prefix)} The keys "
                f"{f'of [{prefix[:-1]}]' if prefix else 'at the top'} are {', '.join(types)}."
            )
        if key in tidy:
            raise InputError(f"{prefix}{key[:-1]} and {prefix}{key} are one key. Give it once.")
        value = _listed(prefix, key, value, names.get(prefix + key, prefix + key)) if key in lists else value
        tidy[key] = (
            _tidied(value, _SECTIONS[key], f"{key}.", names) if shape is Spec and key in _SECTIONS else value
        )
    return tidy


def _listed(prefix: str, key: str, value: Any, called: str) -> list[Any]:
    """Read a list, which may be a single value, or text with commas and ranges."""
    items: list[Any] = [value] if isinstance(value, Mapping) else as_list(value)
    if prefix == "faults." and key not in ("sweep", "models"):
        selected_values(items, called)
    if key in _NUMBER_LISTS:
        return as_numbers(items, called)
    if not all(isinstance(item, str) for item in items):
        return items
    if key == "sweep":
        try:
            return [float(rate) for rate in as_names(items)]
        except ValueError:
            raise InputError(f"{value!r} is no list of rates such as 1e-8,1e-7,1e-6.") from None
    return as_names(items) if key in _NAME_LISTS else items


def _hint(key: str, prefix: str) -> str:
    homes = dict.fromkeys(Spec.__struct_fields__, "above the first [table]")
    for section, shape in sorted(_SECTIONS.items(), key=lambda item: item[0] in ("probe", prefix[:-1])):
        homes |= dict.fromkeys(shape.__struct_fields__, f"under [{section}]")
    if prefix != "faults.":
        homes["models"] = "above the first [table]"
    known = {name: home for name, home in homes.items() if prefix or name != "model"}
    close = difflib.get_close_matches(key.lower(), known, 1)
    return f" Did you mean {close[0]}, {known[close[0]]}?" if close else ""

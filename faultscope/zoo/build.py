"""From a model's name and a recipe to a cached file, by way of the files that it is made from."""

import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from faultscope.base.errors import EngineError, InputError, SourceError
from faultscope.base.files import StrPath
from faultscope.base.progress import log
from faultscope.engine import Settings
from faultscope.layout.container import Model, open_model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.sources.local import LocalFile
from faultscope.llamacpp.imatrix import write_imatrix
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.zoo.cache import BuildRecord, Built, Input, ZooShelf, fingerprint
from faultscope.zoo.manifest import built_in_entries
from faultscope.zoo.origin import resolve
from faultscope.zoo.overrides import chosen_types, confirm_types
from faultscope.zoo.recipe import UNQUANTIZED, Calibration, Recipe, make_recipe
from faultscope.zoo.unquantized import natively_quantized, open_unquantized, write_untied


def build_file(
    name: StrPath, quant: str, *, variant: str | None = None, manifest: StrPath | None = None
) -> Path:
    """The cached file of a zoo model, built first if need be. Copy it before changing it."""
    calibration = Calibration.of()
    recipe = make_recipe(quant, variant, calibration)
    return Builder(open_shelf(name, manifest), calibration, Settings()).build(recipe).path


def open_shelf(name: StrPath, manifest: StrPath | None) -> ZooShelf:
    """A model's folder in the cache, with no file in it that its source would no longer give."""
    shelf = ZooShelf(*resolve(name, manifest))
    if shelf.entry.file or shelf.entry in built_in_entries().values():
        # These never change, and every release has given them the same weights.
        return shelf
    try:
        shelf.clear_if_stale(lambda records: _would_be_made_again(shelf, records))
    except SourceError as error:
        if not shelf.entry.repo:
            raise
        log.warning("An earlier release built %s, and it can't be compared with its source. %s", name, error)
    return shelf


def _would_be_made_again(shelf: ZooShelf, records: list[BuildRecord]) -> bool:
    """Whether files of version 1, which have no licence, are otherwise what their source gives now."""
    if shelf.entry.is_gguf:
        source = open_model(shelf.entry.source)
        used = {record.made_from.get(source.paths[0].name) for record in records}
        return used - {None} == {source.sha256()}
    converted = [record for record in records if not record.made_from]
    return bool(converted) and all(_converts_alike(shelf, record) for record in converted)


def _converts_alike(shelf: ZooShelf, record: BuildRecord) -> bool:
    from faultscope.zoo.convert import convert

    with tempfile.TemporaryDirectory(dir=shelf.folder) as folder:
        draft, untie = Path(folder, "draft"), "untied" in record.recipe.variants
        try:
            convert(
                shelf.entry, draft, name=shelf.name, label=record.recipe.label, untie=untie, licence=False
            )
        except InputError:
            return False
        return sha256_of(LocalFile.open(draft)) == record.sha256


@dataclass(frozen=True)
class Builder:
    shelf: ZooShelf
    calibration: Calibration
    settings: Settings

    def build(self, recipe: Recipe) -> Built:
        file_name = recipe.file_name(self.shelf.name)
        if recipe.has_particulars:
            file_name = f"{file_name.removesuffix('.gguf')}-{fingerprint(recipe.key)}.gguf"
        exact = recipe.quant in UNQUANTIZED and "requantized" not in recipe.variants
        make = self._convert if exact and not self.shelf.entry.is_gguf else self._quantize
        try:
            return self.shelf.get(file_name, recipe, lambda draft: make(recipe, draft))
        except EngineError as error:
            raise EngineError(f"Can't build {file_name}: {error}") from None

    def _convert(self, recipe: Recipe, draft: Path) -> list[Input]:
        from faultscope.zoo.convert import convert

        untie = "untied" in recipe.variants
        convert(self.shelf.entry, draft, name=self.shelf.name, label=recipe.label, untie=untie)
        # llama.cpp checks every tensor's presence and shape against the configuration.
        _require_loadable(open_model(draft), "the converted checkpoint")
        return []

    def _quantize(self, recipe: Recipe, draft: Path) -> list[Input]:
        untied = ("untied",) if "untied" in recipe.variants else ()
        if "requantized" in recipe.variants:
            source = self.build(Recipe("Q8_0", untied)).as_input()
        else:
            source = self._unquantized(untied)
        model = open_model(source.path)
        chosen = chosen_types(model, recipe)
        types = natively_quantized(model) | chosen
        imatrix = self._imatrix(recipe)
        job = QuantizeJob(
            source=source.path,
            output=draft,
            label=recipe.label,
            pure="pure" in recipe.variants,
            tensor_types={f"^{re.escape(name)}$": kind for name, kind in types.items()},
            imatrix=imatrix.path if imatrix else None,
            threads=self.settings.threads,
        )
        run_isolated(quantize, job)
        confirm_types(open_model(draft), chosen, recipe)
        return [source, imatrix] if imatrix else [source]

    def _unquantized(self, variants: tuple[str, ...] = ()) -> Input:
        """What the quantizer starts from: a checkpoint's F16 file, or the GGUF that was named."""
        if not self.shelf.entry.is_gguf:
            return self.build(Recipe("F16", variants)).as_input()
        if not variants:
            return self._original

        def untie(draft: Path) -> list[Input]:
            original = self._original
            write_untied(open_model(original.path), draft)
            # Some architectures have no place for a head of their own.
            _require_loadable(open_model(draft), "this architecture with an untied head")
            return [original]

        return self.shelf.get("untied.gguf", Recipe("source", variants), untie).as_input()

    @cached_property
    def _original(self) -> Input:
        model = open_unquantized(self.shelf.entry.source)
        _require_loadable(model, model.name)
        return Input(model.paths[0], model.sha256(), model.files)

    def _imatrix(self, recipe: Recipe) -> Input | None:
        if recipe.imatrix_sha256 and (file := self.calibration.imatrix):
            return Input(file.path, recipe.imatrix_sha256, (file,))
        if not recipe.imatrix_text_sha256:
            return None
        dataset = f"text with SHA-256 {recipe.imatrix_text_sha256}"

        def compute(draft: Path) -> list[Input]:
            source, text = self._unquantized(), self.calibration.text
            if n_unreached := run_isolated(write_imatrix, source.path, draft, text, dataset, self.settings):
                log.warning(
                    "No token of the text reached %d experts' matrices; a longer one may", n_unreached
                )
            return [source]

        own = Recipe("imatrix", imatrix_text_sha256=recipe.imatrix_text_sha256)
        return self.shelf.get(f"imatrix-{fingerprint(own.key)}.gguf", own, compute).as_input()


def _require_loadable(model: Model, description: str) -> None:
    with Loader() as loader:
        if refusal := loader.ask(model).refusal:
            raise EngineError(f"llama.cpp refuses {description}: {refusal}")

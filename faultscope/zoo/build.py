"""From a model's name and a recipe to a cached file, by way of the files that it is made from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from faultscope.container import open_model
from faultscope.engine import Settings, probe_text
from faultscope.errors import EngineError, InputError
from faultscope.files import StrPath
from faultscope.llamacpp.imatrix import write_imatrix
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, check_loads, quantize
from faultscope.zoo.cache import Built, Shelf, fingerprint
from faultscope.zoo.checkpoint import fetch
from faultscope.zoo.manifest import find_entry
from faultscope.zoo.recipe import UNQUANTIZED, Recipe, make_recipe


def build_file(name: str, quant: str, *, variant: str | None = None, manifest: StrPath | None = None) -> Path:
    """The cached file of a zoo model, built first if need be. Copy it before changing it."""
    builder = Builder.of(name, manifest=manifest)
    return builder.build(builder.recipe(quant, variant)).path


@dataclass(frozen=True)
class Builder:
    shelf: Shelf
    text: str
    """For importance matrices."""
    own_text: bool
    settings: Settings

    @staticmethod
    def of(
        name: str, *, manifest: StrPath | None, text: StrPath | None = None, threads: int | None = None
    ) -> "Builder":
        shelf = Shelf(*find_entry(name, manifest))
        return Builder(shelf, probe_text(text), text is not None, Settings(threads=threads))

    def recipe(
        self, quant: str, variant: str | None, tensor_types: Mapping[str, str] | None = None
    ) -> Recipe:
        return make_recipe(quant, variant, tensor_types=tensor_types, text=self.text, own_text=self.own_text)

    def build(self, recipe: Recipe) -> Built:
        file_name = recipe.file_name(self.shelf.name)
        if recipe.tensor_types or recipe.imatrix_text_sha256:
            file_name = f"{file_name.removesuffix('.gguf')}-{fingerprint(recipe)}.gguf"
        direct = recipe.quant in UNQUANTIZED and "requantized" not in recipe.variants
        make = self._convert if direct else self._quantize
        try:
            return self.shelf.get(file_name, recipe, lambda draft: make(recipe, draft))
        except EngineError as error:
            raise EngineError(f"Can't build {file_name}: {error}") from None

    def _convert(self, recipe: Recipe, draft: Path) -> list[Built]:
        from faultscope.zoo.convert import convert

        untie = "untied" in recipe.variants
        convert(fetch(self.shelf.entry), draft, name=self.shelf.name, label=recipe.label, untie=untie)
        # llama.cpp checks every tensor's presence and shape against the configuration.
        run_isolated(check_loads, draft)
        return []

    def _quantize(self, recipe: Recipe, draft: Path) -> list[Built]:
        through = "Q8_0" if "requantized" in recipe.variants else "F16"
        source = self.build(Recipe(through, ("untied",) if "untied" in recipe.variants else ()))
        chosen = _chosen_types(source.path, recipe.tensor_types)
        imatrix = self._imatrix(recipe) if recipe.imatrix_text_sha256 else None
        job = QuantizeJob(
            source=source.path,
            output=draft,
            label=recipe.label,
            pure="pure" in recipe.variants,
            tensor_types={f"^{re.escape(name)}$": kind for name, kind in chosen.items()},
            imatrix=imatrix.path if imatrix else None,
            threads=self.settings.threads,
        )
        run_isolated(quantize, job)
        made = open_model(draft)
        # llama.cpp falls back to another type without complaint.
        for name, kind in chosen.items():
            if (tensor := made.by_name[name]).type.name != kind:
                raise InputError(
                    f"llama.cpp stores {name}, with rows of {tensor.shape[0]:,}, as {tensor.type.name} "
                    f"and not as {kind}. Choose a type whose blocks divide its rows, or a narrower pattern."
                )
        return [source, imatrix] if imatrix else [source]

    def _imatrix(self, recipe: Recipe) -> Built:
        dataset = f"text with SHA-256 {recipe.imatrix_text_sha256}"

        def make(draft: Path) -> list[Built]:
            source = self.build(Recipe("F16"))
            run_isolated(write_imatrix, source.path, draft, self.text, dataset, self.settings)
            return [source]

        own = Recipe("imatrix", imatrix_text_sha256=recipe.imatrix_text_sha256)
        return self.shelf.get(f"imatrix-{fingerprint(own)}.gguf", own, make)


def _chosen_types(source: Path, patterns: Mapping[str, str]) -> dict[str, str]:
    """The type of each matrix that a pattern names."""
    matrices = [t.name for t in open_model(source).tensors if t.type.name != "F32"] if patterns else []
    chosen: dict[str, str] = {}
    for pattern, kind in patterns.items():
        matched = [name for name in matrices if fnmatchcase(name, pattern)]
        if not matched:
            raise InputError(f"{pattern!r} names no matrix of {source.name}. Try one like '*.ffn_up.weight'.")
        chosen = dict.fromkeys(matched, kind) | chosen
    return chosen

"""Listing and building real models of known history."""

import contextlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from faultscope.base.arguments import as_names, checked
from faultscope.base.errors import InputError, SourceError, option
from faultscope.base.files import StrPath, atomic_output, check_output, expanded
from faultscope.engine import Settings
from faultscope.layout.container.model import sha256_of
from faultscope.layout.sources.local import LocalFile
from faultscope.llamacpp.builds import on_build
from faultscope.zoo import read_manifests
from faultscope.zoo.build import Builder, open_shelf
from faultscope.zoo.cache import BuildRecord, Built, ZooShelf, stored_records
from faultscope.zoo.checkpoint import local_files
from faultscope.zoo.manifest import ManifestEntry
from faultscope.zoo.overrides import read_tensor_type_file
from faultscope.zoo.recipe import QUANTS, VARIANTS, Calibration, make_recipe


class ZooModel(msgspec.Struct, frozen=True):
    name: str
    checkpoint: ManifestEntry
    files: list[str]
    """Those in the cache."""


class ZooListing(msgspec.Struct, frozen=True):
    models: list[ZooModel]
    files: list[str]
    """Every model's cached files."""
    quants: list[str]
    variants: dict[str, str]


class ZooBuild(msgspec.Struct, frozen=True):
    files: list[str]
    records: list[BuildRecord]
    """How each of `files` was made."""


def _cached(name: str, entry: ManifestEntry) -> list[str]:
    # A checkpoint folder that is gone should not hide the other models.
    with contextlib.suppress(SourceError):
        return [str(path) for path in sorted(ZooShelf(name, entry).folder.glob(f"{name}-*.gguf"))]
    return []


@checked
def zoo_list(*, manifest: StrPath | None = None) -> ZooListing:
    """The models that the zoo can build, and their cached files. It needs no network."""
    models = [ZooModel(name, entry, _cached(name, entry)) for name, entry in read_manifests(manifest).items()]
    shown = {file for model in models for file in model.files}
    # Any other model that has files in the cache follows, under the name that builds it.
    for name, entry in dict.fromkeys((record.model, record.checkpoint) for record in stored_records()):
        if files := [file for file in _cached(name, entry) if file not in shown]:
            models.append(ZooModel(entry.source, entry, files))
            shown.update(files)
    return ZooListing(models, [file for m in models for file in m.files], list(QUANTS), dict(VARIANTS))


@checked
@on_build
def zoo_build(
    name: StrPath,
    *,
    quant: str | Sequence[str] = "Q4_0",
    variant: str | Sequence[str] = "plain",
    out: StrPath | None = None,
    tensor_types: Mapping[str, str] | None = None,
    tensor_type_file: StrPath | None = None,
    imatrix_text: StrPath | None = None,
    imatrix: StrPath | None = None,
    manifest: StrPath | None = None,
    threads: int | None = None,
    force: bool = False,
    llama_cpp: StrPath | None = None,
) -> ZooBuild:
    """Build a model in each format and variant, and copy the files to the folder `out` if one is given.

    `name` is a model of the zoo, a Hugging Face repository as `OWNER/REPO[@REVISION]`, a checkpoint's folder,
    or a GGUF in F16, BF16 or F32. `quant` and `variant` are lists or comma-separated text; `+` joins variants
    in one file. `tensor_types` maps globs of tensor names to types. `tensor_type_file` and `imatrix` are
    files as llama-quantize takes them.
    """
    settings, calibration = Settings(threads=threads), Calibration.of(imatrix_text, imatrix)
    listed_types = None if tensor_type_file is None else read_tensor_type_file(tensor_type_file)
    asked = [
        make_recipe(each_quant, each_variant, calibration, tensor_types, listed_types)
        for each_quant in _items(quant, "quant")
        for each_variant in _items(variant, "variant")
    ]
    folder = None if out is None else expanded(out)
    if folder and folder.exists() and not folder.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the models.")
    shelf = open_shelf(name, manifest)
    builder = Builder(shelf, calibration, settings)
    recipes = {recipe.file_name(shelf.name): recipe for recipe in asked}
    built = {file_name: builder.build(recipe) for file_name, recipe in recipes.items()}
    if folder:
        inputs = [*local_files(shelf.entry), *filter(None, (tensor_type_file, imatrix_text, imatrix))]
        built = _copied({folder / file_name: file for file_name, file in built.items()}, inputs, force)
    return ZooBuild([str(file.path) for file in built.values()], [file.record for file in built.values()])


def _items(given: str | Sequence[str], name: str) -> list[str]:
    if items := [item for item in as_names(given) if item.strip(" ,")]:
        return items
    raise InputError(f"{option(name)} needs at least one name.")


def _copied(files: dict[Path, Built], inputs: Sequence[StrPath], force: bool) -> dict[str, Built]:
    """Copies and never links, so that damage done to one stays out of the cache."""
    due = {
        to: file
        for to, file in files.items()
        if not to.is_file() or sha256_of(LocalFile.open(to)) != file.record.sha256
    }
    inputs = [*inputs, *(file.path for file in files.values())]
    for target in due:
        check_output(target, force=force, inputs=inputs)
    for target, file in due.items():
        with atomic_output(target, force=force, inputs=inputs) as draft:
            shutil.copyfile(file.path, draft)
    return {target.name: msgspec.structs.replace(file, path=target) for target, file in files.items()}

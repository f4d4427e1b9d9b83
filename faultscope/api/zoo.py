"""Real models of known history."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from faultscope.errors import InputError
from faultscope.files import StrPath, atomic_output, check_output, expanded
from faultscope.zoo import read_manifests
from faultscope.zoo.build import Builder
from faultscope.zoo.cache import Built, file_sha256
from faultscope.zoo.results import ZooBuild, ZooListing, list_models


def zoo_list(*, manifest: StrPath | None = None) -> ZooListing:
    """The models that the zoo can build, and their cached files. It needs no network."""
    return list_models(read_manifests(manifest))


def zoo_build(
    name: str,
    *,
    quant: str | Sequence[str] = "Q4_0",
    variant: str | Sequence[str] = "plain",
    out: StrPath | None = None,
    tensor_types: Mapping[str, str] | None = None,
    imatrix_text: StrPath | None = None,
    manifest: StrPath | None = None,
    threads: int | None = None,
    force: bool = False,
) -> ZooBuild:
    """Build a model in each format and variant, and copy the files to the folder `out` if one is given.

    `quant` and `variant` are lists or comma-separated text; `+` joins variants in one file. `tensor_types`
    maps globs of tensor names to types.
    """
    builder = Builder.of(name, manifest=manifest, text=imatrix_text, threads=threads)
    asked = [
        builder.recipe(q, v, tensor_types) for q in _items(quant, "quant") for v in _items(variant, "variant")
    ]
    recipes = {recipe.file_name(builder.shelf.name): recipe for recipe in asked}
    folder = None if out is None else expanded(out)
    if folder and folder.exists() and not folder.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the models.")
    built = {file_name: builder.build(recipe) for file_name, recipe in recipes.items()}
    if folder:
        built = _copied({folder / file_name: file for file_name, file in built.items()}, force)
    return ZooBuild([str(file.path) for file in built.values()], [file.record for file in built.values()])


def _items(given: str | Sequence[str], what: str) -> list[str]:
    parts = [given] if isinstance(given, str) else given
    if items := [item for part in parts for item in part.split(",") if item.strip()]:
        return items
    raise InputError(f"Name at least one {what}.")


def _copied(files: dict[Path, Built], force: bool) -> dict[str, Built]:
    """Copies and never links, so that damage done to one stays out of the cache."""
    due = {
        to: file for to, file in files.items() if not to.is_file() or file_sha256(to) != file.record.sha256
    }
    cached = [file.path for file in files.values()]
    for target in due:
        check_output(target, force=force, inputs=cached)
    for target, file in due.items():
        with atomic_output(target, force=force, inputs=cached) as draft:
            shutil.copyfile(file.path, draft)
    return {target.name: msgspec.structs.replace(file, path=target) for target, file in files.items()}

"""Is my copy damaged, where, and can it be mended?"""

import os
from collections.abc import Iterable
from pathlib import Path

from faultscope.container import open_model
from faultscope.errors import FaultscopeError, InputError
from faultscope.files import StrPath, atomic_output, expanded
from faultscope.integrity.checking import check_model
from faultscope.integrity.findings import Checked, CheckResult, Finding
from faultscope.integrity.folders import model_names
from faultscope.integrity.geometry import DEFAULT_OVERHEAD_PERCENT, plan
from faultscope.integrity.repairing import Repaired, repair_by_guess, repair_from_seal
from faultscope.integrity.sealfile import Sealed, open_seal, write_seal
from faultscope.integrity.views import View
from faultscope.sources import open_source


def check(
    models: StrPath | Iterable[StrPath], *, against: StrPath | None = None, seal: StrPath | None = None
) -> CheckResult:
    """Look for damage in models or folders of them: by themselves, against a sound copy, or against a seal.

    A single file that can't be checked is an error. Among several, it gets the verdict `refused`.
    """
    given = [models] if isinstance(models, str | os.PathLike) else list(models)
    names = model_names(given)
    if not names:
        raise InputError("Name at least one model or folder to check.")
    reference = None if against is None else open_model(against)
    if reference:
        reference.require_sound()
    sealed = None if seal is None else open_seal(seal)
    verdicts: list[Checked] = []
    findings: list[Finding] = []
    for name in names:
        try:
            verdict, found = check_model(open_source(name), reference=reference, seal=sealed)
        except FaultscopeError as error:
            if len(names) == 1:
                raise
            verdict, found = Checked(name=name, verdict="refused", error=str(error)), []
        verdicts.append(verdict)
        findings += found
    sound = all(verdict.verdict == "sound" for verdict in verdicts)
    return CheckResult(sound=sound, findings=tuple(findings), models=tuple(verdicts))


def seal(
    model: StrPath,
    *,
    output: StrPath | None = None,
    overhead_percent: float = DEFAULT_OVERHEAD_PERCENT,
    force: bool = False,
) -> Sealed:
    """Write a sidecar from which later damage can be found and mended.

    It is named after the first shard, with `.seal` added, and lies beside it, or in `output` if that is a
    folder. The seal of a downloaded `hf:` model lies in the working folder.
    """
    opened = open_model(model)
    opened.require_sound()
    view = View.of([shard.source for shard in opened.shards])
    geometry = plan(view.sizes, overhead_percent)
    beside = Path() if os.fspath(model).startswith("hf:") else expanded(model).parent
    path = beside if output is None else expanded(output)
    if path.is_dir() or os.fspath(output or "").endswith(("/", os.sep)):
        path /= f"{view.files[0].file_name}.seal"
    with atomic_output(path, force=force, inputs=opened.paths) as draft, draft.open("wb") as file:
        digests = write_seal(view, geometry, file)
    return Sealed(
        model=opened.name,
        seal=path,
        model_bytes=geometry.n_bytes,
        seal_bytes=geometry.seal_bytes,
        sha256=tuple(digests),
        sector_bytes=geometry.sector_bytes,
        burst_bytes=geometry.burst_bytes,
    )


def repair(
    model: StrPath, *, output: StrPath, seal: StrPath | None = None, guess: bool = False, force: bool = False
) -> Repaired:
    """Write a mended copy, proved by a `seal`, or with `guess` one whose likely flips are undone.

    If a seal can't restore every byte, that is an error and nothing is written.
    """
    if guess == (seal is not None):
        raise InputError("Give either --seal FILE, for a repair that is proved, or --guess.")
    if seal is None:
        return repair_by_guess(open_model(model), output, force=force)
    return repair_from_seal(open_source(model), open_seal(seal), output, force=force)

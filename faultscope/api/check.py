"""Is my copy damaged, and where?"""

import os
from collections.abc import Iterable

from faultscope.container import open_model
from faultscope.container.discover import model_names
from faultscope.errors import FaultscopeError, InputError
from faultscope.files import StrPath
from faultscope.integrity.check import check_model
from faultscope.integrity.findings import Checked, CheckResult, Finding
from faultscope.integrity.seal.file import open_seal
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

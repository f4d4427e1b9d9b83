"""Why a model differs from its seal or a reference, and what to do about it."""

from faultscope.base.errors import option
from faultscope.base.system import system
from faultscope.integrity.baselines import ForeignSeal, MissingModel, UnusableSeal, WornSeal
from faultscope.integrity.copies import CopiesDiffer
from faultscope.integrity.findings import Finding, Remedies, Ruling
from faultscope.integrity.proof import PublishedSurplus
from faultscope.report.lists import some
from faultscope.report.text import counted, number, quoted_command

_KEYS_SHOWN = 5


def explain_ruling(ruling: Ruling, remedies: Remedies) -> str:
    """For any cause but damage to the model: what was found, and what would decide."""
    model = remedies.model or "the model"
    baseline = f"the seal {remedies.seal}" if remedies.seal else f"the reference {remedies.reference}"
    seal_again = f"seal it again with {_seal_command(remedies)}"
    compare = (
        f"See how they differ with {quoted_command('faultscope', 'diff', model, remedies.reference or '')}."
    )
    match ruling.cause:
        case "other_model":
            found = f"has other weights in {ruling.tensor}" if ruling.tensor else "is laid out otherwise"
            step = f"If you changed it, {seal_again}." if remedies.seal else compare
            return f"{model} {found} than {baseline}, which is of another model or quantization. {step}"
        case "edited":
            keys = some(ruling.keys, _KEYS_SHOWN)
            found = f"{model} differs from {baseline} as an edit leaves it, in {keys or 'its layout'}."
            if ruling.also_damaged:
                return (
                    f"{found} It also has other changes, which look like damage. Write the unedited file "
                    f"with `faultscope repair` and {option('output')}, and edit that anew."
                )
            return f"{found} " + (f"If you made it, {seal_again}." if remedies.seal else compare)
        case "baseline_damaged":
            return _baseline_damaged(ruling, remedies, baseline)
    if not remedies.restorable:
        return (
            f"It has changed since it was sealed, and shows no damage. If you edited it, {seal_again}; "
            "if not, download it again."
        )
    return (
        f"Nothing shows whether {model} or {baseline} is the damaged one: neither has a finding, and no run "
        f"tells them apart. The publisher's digest, as {option('sha256')}, would decide."
    )


def _baseline_damaged(ruling: Ruling, remedies: Remedies, baseline: str) -> str:
    model = remedies.model or "the model"
    if ruling.decided_by_run:
        theirs, ours = (number(ppl) if ppl else "no finite one" for ppl in (ruling.baseline_ppl, ruling.ppl))
        why = f"its perplexity on the probe is {theirs}, against {ours} for {model}"
    elif ruling.proof:
        why = f"it fails {ruling.proof}"
    else:
        why = f"it shows damage in {ruling.tensor} that {model} doesn't"
    if remedies.seal:
        found = f"The seal {remedies.seal} was made of a file that was already damaged: {why}."
        if ruling.also_damaged:
            return f"{found} Download the file again."
        return f"{found} Keep this one, and seal it again with {_seal_command(remedies)}."
    if ruling.also_damaged:
        return f"The reference {remedies.reference} is damaged too: {why}. Name another copy."
    return f"The damaged one is {baseline}: {why}. Keep {model}, and replace the reference."


def _seal_command(remedies: Remedies) -> str:
    place = ["-o", remedies.seal] if remedies.seal and remedies.seal != f"{remedies.model}.seal" else []
    return quoted_command("faultscope", "seal", remedies.model or "MODEL", *place, "--force")


def describe_protection(finding: Finding, remedies: Remedies) -> str | None:
    """A sentence for a finding about a seal, a digest or a file's two copies."""
    again = _seal_command(Remedies(model=remedies.model))
    match finding:
        case ForeignSeal():
            return (
                f"The seal {finding.seal} is of another file or of a damaged copy, or this one was replaced "
                f"since, so it doesn't protect it. Use the seal that was made from this file, or run {again}."
            )
        case UnusableSeal():
            return f"Its seal doesn't protect it. {finding.error} To seal this one, run {again}."
        case WornSeal():
            command = _seal_command(Remedies(model=remedies.model, seal=finding.seal))
            return f"The seal {finding.seal} has damage that it could mend itself. Renew it with {command}."
        case MissingModel():
            return (
                f"{finding.model} was sealed in {finding.seal}, and is gone. Bring it back, or if you "
                "removed it on purpose, delete the seal too."
            )
        case PublishedSurplus():
            return "Extra bytes follow its last tensor. It was published so, and runtimes pass over them."
        case CopiesDiffer():
            return describe_copies(finding, remedies)
    return None


def describe_copies(finding: CopiesDiffer, remedies: Remedies) -> str:
    bits = f"{counted(finding.n_bits, 'bit')} (the first in byte {finding.byte_offset:,})"
    drop = system.evict_command(finding.file)
    or_drop = f" or drop the cached copy with `{drop}`" if drop else ""
    if finding.kind == "bad_memory":
        return (
            f"It is the memory and not the file: the disk's copy of {finding.file} is right, but the copy in "
            f"the page cache, which llama.cpp maps, differs in {bits}. Stop the programs that use it, test "
            f"the machine's memory, and restart it{or_drop}."
        )
    if finding.kind == "bad_disk":
        command = quoted_command("faultscope", "repair", remedies.model or "", *remedies.proofs, "--replace")
        return (
            f"The disk's copy of {finding.file} differs in {bits} from the one in the page cache, which is "
            f"still right. Check the disk, and before the machine restarts, write it anew with {command}."
        )
    return (
        f"The disk's copy of {finding.file} differs in {bits} from the one in the page cache, and nothing "
        "proves either. Test the machine's memory and its disk, and download the file again."
    )

"""A repair that undoes the likely flips that a check finds. Only a digest can prove it."""

import numpy as np

from faultscope.base.errors import FormatError, InputError, option
from faultscope.integrity.findings import Finding
from faultscope.integrity.proof import Proof
from faultscope.integrity.repair.destination import Destination
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.rules.builtin import find_damage
from faultscope.layout.container import Model, load_model
from faultscope.layout.container.overlay import Changes, View
from faultscope.layout.sources.origin import with_refetch_advice


class NoGuessError(InputError):
    """No flip explains these findings, if there are any. The caller words them."""

    def __init__(self, model: Model, proof: Proof, findings: list[Finding]) -> None:
        fails = f", though it fails {proof.name}" if proof.name else ""
        super().__init__(f"There is no likely flip to undo in {model.name}{fails}")
        self.findings = findings


def repair_by_guess(model: Model, proof: Proof, to: Destination) -> Repaired:
    """For a model that `proof` doesn't verify already."""
    view = View.of(model.sources)
    to.check(view)
    findings = find_damage(model)
    guesses = tuple(finding for finding in findings if finding.likely_bit is not None)
    if not (findings or proof.name or to.copies_sound):
        return Repaired(model=model.name, verified=False)
    if not guesses:
        raise NoGuessError(model, proof, findings)
    if to.replaces and not proof.name:
        raise InputError(
            f"Nothing could prove a guess about {model.name}, so it is not replaced. Give its digest as "
            f"{option('sha256')}, or write a copy with {option('output')}."
        )
    mended = view.changed(Changes.of_bits(np.array([finding.likely_bit for finding in guesses])))
    with to.drafts(view) as drafts:
        digests = drafts.write(mended)
        disproof = proof.failed_by(digests)
        if disproof and to.replaces:
            message = (
                f"With its likely flips undone, {model.name} still fails {disproof}, so it is not replaced."
            )
            raise FormatError(with_refetch_advice(message, model.sources[0]))
        verified = bool(proof.name and not disproof)
        remaining = [] if verified else find_damage(load_model(mended.files[0]))
    return drafts.result(
        model=model.name,
        sha256=digests,
        verified=verified,
        bits_changed=len(guesses),
        guesses=guesses,
        remaining=tuple(remaining),
        proof=proof.name if verified else None,
        disproof=disproof,
    )

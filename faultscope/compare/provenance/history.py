"""Where one file came from: what its metadata claims, and what its types and values show."""

from dataclasses import dataclass

from faultscope.base.errors import EngineError
from faultscope.compare.layout import head_kind
from faultscope.compare.metadata import LABEL_KEYS, shown
from faultscope.compare.provenance import marks
from faultscope.compare.provenance.records import Unread
from faultscope.compare.provenance.routes import trace
from faultscope.compare.records import Mark, PlanName, Provenance, RecipeMatch, TypeChoice
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.recipe import Plan, plans

_CLAIMS = ("quantize.", "general.quantized_by", "general.source.", "general.base_model.", *LABEL_KEYS)
_LEFT_ALONE = "unquantized"


@dataclass(frozen=True)
class History:
    """A file's provenance, with llama.cpp's plans for its types. There are none if llama.cpp can't say."""

    provenance: Provenance
    plans: dict[str, Plan]

    def follows(self, plan: PlanName, tensor: Tensor) -> bool:
        return plan in self.plans and _follows(self.plans[plan], tensor)

    def asked(self, tensor: Tensor) -> str | None:
        """The type that the recipe wanted for a tensor that got what the recipe gives it."""
        nearest = self.provenance.recipe.nearest
        if nearest is None or not self.follows(nearest, tensor):
            return None
        return self.plans[nearest].asked.get(tensor.name)


def history(model: Model, *, read_values: bool, source: Model | None = None) -> History:
    imatrix: Mark = Unread(answer="unknown")
    bf16_origin = quantized_up = imatrix
    traced = None
    if read_values:
        samples = marks.take_samples(model)
        imatrix, bf16_origin = marks.imatrix_mark(samples), marks.bf16_mark(samples)
        quantized_up = marks.quantized_up_mark(samples)
        if source:
            traced, imatrix = trace(model, samples, source, imatrix)
    try:
        known = plans(model)
        recipe = _recipe(model, known, imatrix)
    except EngineError as error:
        known, recipe = {}, RecipeMatch(nearest=None, failure=str(error))
    provenance = Provenance(
        claims={key: shown(entry.value) for key, entry in model.metadata.items() if key.startswith(_CLAIMS)},
        head=head_kind(model, read_values=read_values),
        recipe=recipe,
        imatrix=imatrix,
        bf16_origin=bf16_origin,
        quantized_up=quantized_up,
        route=traced,
    )
    return History(provenance, known)


def _follows(plan: Plan, tensor: Tensor) -> bool:
    if tensor.name in plan.types:
        return tensor.type.name == plan.types[tensor.name]
    return tensor.type.known and not tensor.type.quantized


def _recipe(model: Model, known: dict[str, Plan], imatrix: Mark) -> RecipeMatch:
    tensors = list(model.by_name.values())
    candidates: tuple[PlanName, ...] = (
        ("standard", "pure") if imatrix.answer == "no" else ("standard", "imatrix", "pure")
    )
    misses = {name: [t for t in tensors if not _follows(known[name], t)] for name in candidates}
    # Overrides can bring a file nearer to pure by chance, so pure has to fit exactly.
    nearest = min((n for n in candidates if n != "pure" or not misses[n]), key=lambda name: len(misses[name]))
    plan = known[nearest]
    usual: PlanName = "standard" if nearest == "pure" else nearest
    fallbacks = [
        TypeChoice(t.name, t.type.name, plan.asked[t.name], t.shape[0])
        for t in tensors
        if _follows(plan, t) and plan.types.get(t.name) != plan.asked.get(t.name)
    ]
    departures = [
        TypeChoice(t.name, t.type.name, known[usual].types.get(t.name, _LEFT_ALONE), t.shape[0])
        for t in misses[usual]
    ]
    label = model.label.name if model.label else None
    return RecipeMatch(nearest=nearest, label=label, fallbacks=fallbacks, departures=departures)

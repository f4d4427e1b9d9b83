"""Where one file came from: what its metadata claims, and what its types and values show."""

from dataclasses import dataclass

from faultscope.compare.layout import head_kind
from faultscope.compare.metadata import LABEL_KEYS, shown
from faultscope.compare.provenance import marks
from faultscope.compare.provenance.routes import trace
from faultscope.compare.records import PlanName, Provenance, Recipe, Sign, TypeChoice
from faultscope.compare.wording import n_of, tally
from faultscope.container import Model, Tensor
from faultscope.errors import EngineError
from faultscope.llamacpp.recipe import Plan, plans

_CLAIMS = ("quantize.", "general.quantized_by", "general.source.", "general.base_model.", *LABEL_KEYS)
_UNREAD = Sign("unknown", "only the header was read")
_LEFT_ALONE = "unquantized"


@dataclass(frozen=True)
class History:
    """A provenance, with the plans behind its recipe: none if llama.cpp can't say."""

    provenance: Provenance
    plans: dict[str, Plan]

    def follows(self, plan: PlanName, tensor: Tensor) -> bool:
        return plan in self.plans and _follows(self.plans[plan], tensor)

    def asked(self, tensor: Tensor) -> str | None:
        """The type that the recipe wanted for a tensor that got what the recipe gives it."""
        nearest = self.provenance.recipe.nearest
        return (
            self.plans[nearest].asked.get(tensor.name) if nearest and self.follows(nearest, tensor) else None
        )


def history(model: Model, *, read_values: bool, source: Model | None = None) -> History:
    imatrix = bf16_origin = quantized_up = _UNREAD
    route = None
    if read_values:
        samples = marks.take_samples(model)
        imatrix, bf16_origin = marks.imatrix_sign(samples), marks.bf16_sign(samples)
        quantized_up = marks.quantized_up_sign(samples)
        if source:
            route, imatrix = trace(model, samples, source, imatrix)
    try:
        known = plans(model)
        recipe = _recipe(model, known, imatrix)
    except EngineError as error:
        known, recipe = {}, Recipe(nearest=None, message=f"can't tell llama.cpp's recipe: {error}")
    provenance = Provenance(
        claims={key: shown(entry.value) for key, entry in model.metadata.items() if key.startswith(_CLAIMS)},
        head=head_kind(model, read_values=read_values),
        recipe=recipe,
        imatrix=imatrix,
        bf16_origin=bf16_origin,
        quantized_up=quantized_up,
        route=route,
    )
    return History(provenance, known)


def _follows(plan: Plan, tensor: Tensor) -> bool:
    if tensor.name in plan.types:
        return tensor.type.name == plan.types[tensor.name]
    return tensor.type.known and not tensor.type.quantized


def _recipe(model: Model, known: dict[str, Plan], imatrix: Sign) -> Recipe:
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
    recipe = f"llama.cpp's recipe for {label}" + " with an importance matrix" * (nearest == "imatrix")
    if nearest == "pure":
        message = f"is {label} as --pure makes it, unlike the recipe in {n_of(len(departures), 'tensor')}"
    elif departures:
        swaps = tally(f"{choice.type} for {choice.expected}" for choice in departures)
        message = f"departs from {recipe} in {n_of(len(departures), 'tensor')}: {swaps}"
    else:
        message = f"follows {recipe}"
    return Recipe(nearest=nearest, message=message, fallbacks=fallbacks, departures=departures)

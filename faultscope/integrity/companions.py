"""Whether a projector or an adapter fits the language models that it was given with."""

from collections.abc import Iterator, Sequence

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.attachments import adapter_faults
from faultscope.integrity.rules.subject import attachment_kind
from faultscope.layout.container import Model
from faultscope.layout.container.model import EMBEDDING
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.log import reason_in

_PROJECTING = ("mm.", "resampler.", "adapter.")


class ProjectorMisfit(Caution, frozen=True, kw_only=True):
    kind: str = "projector_mismatch"
    base: str
    width: int
    base_width: int


class AdapterMisfit(Caution, frozen=True, kw_only=True):
    kind: str = "adapter_mismatch"
    base: str
    shape: tuple[int, ...]
    """Of the base's tensor, as the adapter needs it."""
    base_shape: tuple[int, ...] | None
    """None if the base has no such tensor."""


class AdapterOfOtherArchitecture(Caution, frozen=True, kw_only=True):
    kind: str = "adapter_mismatch"
    base: str
    architecture: str | None
    base_architecture: str | None


class AdapterRefused(Caution, frozen=True, kw_only=True):
    kind: str = "adapter_mismatch"
    base: str
    reason: str


def misfit(companion: Model, others: Sequence[Model], loader: Loader) -> Finding | None:
    """How a companion fails to fit the first of the language models among others, if it fits none of them."""
    if not attachment_kind(companion) and companion.architecture != "controlvector":
        return None
    bases = (other for other in others if EMBEDDING in other.by_name and not other.problems)
    found = []
    for base in bases:
        if not (finding := next(_misfits(companion, base, loader), None)):
            return None
        found.append(finding)
    return next(iter(found), None)


def _misfits(companion: Model, base: Model, loader: Loader) -> Iterator[Finding]:
    base_width = base.hyperparameter("embedding_length") or base.by_name[EMBEDDING].shape[0]
    if attachment_kind(companion) == "projector":
        widths = _possible_widths(companion)
        if widths and base_width not in widths:
            yield ProjectorMisfit(base=base.name, width=widths[0], base_width=base_width)
    elif companion.architecture == "controlvector":
        for tensor in companion.tensors:
            if tensor.shape != (base_width,):
                yield AdapterMisfit(
                    tensor=tensor.name, base=base.name, shape=tensor.shape, base_shape=(base_width,)
                )
    else:
        yield from _lora_misfits(companion, base)
        intact = not companion.problems and not any(adapter_faults(companion))
        if intact and (refused := loader.attach(companion, base)):
            yield AdapterRefused(base=base.name, reason=reason_in(refused))


def _possible_widths(projector: Model) -> list[int]:
    """The widths that a projector may give, the likeliest first. Each family names its last matrix anew."""
    tensors = [tensor for tensor in projector.tensors if tensor.name.startswith(_PROJECTING)]
    sizes = [size for tensor in sorted(tensors, key=lambda tensor: tensor.name) for size in tensor.shape]
    for part in ("vision", "audio"):
        declared = projector.hyperparameter(f"{part}.projection_dim")
        # Early projectors copied this key from the encoder, where it means something else.
        if declared in sizes and declared != projector.hyperparameter(f"{part}.embedding_length"):
            return [size for size in sizes if size == declared]
    return sizes[::-1]


def _lora_misfits(adapter: Model, base: Model) -> Iterator[Finding]:
    """A pair of matrices A and B changes a tensor with A's row length and B's number of rows."""
    if adapter.architecture != base.architecture:
        yield AdapterOfOtherArchitecture(
            base=base.name, architecture=adapter.architecture, base_architecture=base.architecture
        )
    for a in adapter.tensors:
        name = a.name.removesuffix(".lora_a")
        b = adapter.by_name.get(f"{name}.lora_b")
        if not b or min(len(a.shape), len(b.shape)) < 2:
            continue
        # For the embedding, the two change places.
        shape = (b.shape[1], a.shape[1]) if name == EMBEDDING else (a.shape[0], b.shape[1])
        target = base.by_name.get(name)
        if not target or target.shape[:2] != shape:
            yield AdapterMisfit(
                tensor=name, base=base.name, shape=shape, base_shape=target.shape if target else None
            )

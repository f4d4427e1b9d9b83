"""llama-quantize's own mixes: what a recipe must beat, and the labels that tell a file's size."""

from collections.abc import Container
from typing import NamedTuple

from faultscope.attribution.recipe import TensorTypes, file_bytes
from faultscope.layout.container import Model
from faultscope.layout.quants import type_by_name
from faultscope.layout.quants.labels import NEED_IMATRIX, Label, label_by_name
from faultscope.llamacpp.recipe import types_by_label

# Those that publishers ship. Of two with one size, as in a model too narrow for K-quants, the first counts.
_LABELS = (
    *(
        "Q8_0",
        "Q6_K",
        "Q5_K_M",
        "Q5_K_S",
        "Q4_K_M",
        "Q4_K_S",
        "IQ4_XS",
        "Q3_K_L",
        "Q3_K_M",
        "IQ3_M",
        "Q3_K_S",
    ),
    *("IQ3_XS", "IQ3_XXS", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
)


class Mix(NamedTuple):
    label: Label
    recipe: TensorTypes
    n_bytes: int
    """Without the few keys that name an importance matrix."""


class PlainMixes:
    """Those that can be built from a source, given the tensors that an importance matrix covers."""

    def __init__(self, source: Model, quantizable: Container[str], covered: Container[str]) -> None:
        self._source, self.mixes = source, []
        labels = [label_by_name(name) for name in _LABELS if covered or name not in NEED_IMATRIX]
        for label, types in types_by_label(source, labels, has_imatrix=bool(covered)).items():
            if all(name in covered for name, kind in types.items() if kind in NEED_IMATRIX):
                recipe = {
                    t.name: type_by_name(types.get(t.name, t.type.name))
                    for t in source.tensors
                    if t.name in quantizable
                }
                self.mixes.append(Mix(label, recipe, file_bytes(source, recipe, has_imatrix=False)))

    def largest_within(self, n_bytes: int) -> Mix | None:
        return max(
            (mix for mix in self.mixes if mix.n_bytes <= n_bytes), key=lambda mix: mix.n_bytes, default=None
        )

    def label_for(self, recipe: TensorTypes) -> Label:
        """That of the mix nearest in size. Under a label such as F16, llama-quantize ignores a recipe."""
        n_bytes = file_bytes(self._source, recipe, has_imatrix=False)
        nearest = min(self.mixes, key=lambda mix: abs(mix.n_bytes - n_bytes), default=None)
        return nearest.label if nearest else label_by_name("Q8_0")

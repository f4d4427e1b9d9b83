"""A worker that holds the source and the model, as its parent sees it."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from faultscope.attribution.kept import KeptRuns, versions
from faultscope.attribution.rounding import Importance, RoundingErrors, rounding_errors
from faultscope.attribution.shelf import Shelf
from faultscope.attribution.swap import Overview, Swapper
from faultscope.base.arrays import Floats
from faultscope.engine.runnable import start_timeout_s
from faultscope.engine.types import Probe
from faultscope.layout.container import Model
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.builds import proved
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.settings import Settings

# The slowest quantizers, on one slow core, take more weights a second than this.
_MIN_WEIGHTS_PER_S = 1e4


class SwapClient(Hosted[Swapper]):
    """With `keeps`, each KL goes to the cache, and one that is there is not measured again."""

    def __init__(self, model: Model, source: Model, probe: Probe, settings: Settings, *, keeps: bool) -> None:
        self._model, self._source, self.probe, self.settings = model, source, probe, settings
        self._timeout_s = sum(start_timeout_s(each, probe.tokens * probe.windows) for each in (model, source))
        super().__init__(Swapper, model, source, probe, settings, start_timeout_s=self._timeout_s)
        self.overview: Overview = self.call(attrgetter("overview"))
        # The floor is itself a measurement, so it tells apart machines that share a cache.
        machine = (proved(settings.llama_cpp).sha256, settings.gpu_layers, self.overview.kl_floor)
        self._kept = KeptRuns((versions(source), probe, machine)) if keeps else None

    def moved_to(self, probe: Probe) -> "SwapClient":
        """Let go of the files, and hold them again for another probe."""
        self.close()
        return SwapClient(self._model, self._source, probe, self.settings, keeps=bool(self._kept))

    def kl(self, key: object, measure: Callable[[], Floats]) -> Floats:
        """What was kept under a key, or else what `measure` gives. It needs no worker."""
        return self._kept.kl(key, measure) if self._kept else measure()

    def kl_swapped(self, names: Sequence[str]) -> Floats:
        key = (tuple(names), versions(self._model))
        return self.kl(key, lambda: self.call(Swapper.kl_swapped, names, timeout_s=self._timeout_s))

    def kl_requantized(self, names: Sequence[str], ggml_type: GgmlType, shelf: Shelf) -> Floats:
        n_weights = sum(self._source.by_name[name].n_weights for name in names)
        timeout_s = self._timeout_s + n_weights / _MIN_WEIGHTS_PER_S
        return self.kl(
            (tuple(names), ggml_type.name, shelf.folder.name),
            lambda: self.call(Swapper.kl_requantized, names, ggml_type, shelf, timeout_s=timeout_s),
        )

    def rounding_errors(
        self, types: Mapping[str, Sequence[GgmlType]], importance: Importance
    ) -> dict[str, RoundingErrors]:
        return self.call(_rounding_errors, self._source, self._model, types, importance)


def _rounding_errors(swapper: Swapper, *arguments: Any) -> dict[str, RoundingErrors]:
    return rounding_errors(swapper.inputs(), *arguments)

"""A worker that holds the source and the model, as its parent sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from faultscope.attribution.rounding import Importance, RoundingErrors, rounding_errors
from faultscope.attribution.swap import Overview, Swapper
from faultscope.engine.metrics.logits import Floats
from faultscope.engine.runnable import start_timeout_s
from faultscope.engine.types import Probe
from faultscope.layout.container import Model
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

# The slowest quantizers, on one slow core, take more weights a second than this.
_MIN_WEIGHTS_PER_S = 1e4


class SwapClient:
    def __init__(self, model: Model, source: Model, probe: Probe, settings: Settings) -> None:
        self._model, self._source = model, source
        self._timeout_s = sum(start_timeout_s(each, probe.tokens * probe.windows) for each in (model, source))
        self._worker = Worker()
        try:
            self.overview = self._worker.call(
                _start, model, source, probe, settings, timeout_s=self._timeout_s
            )
        except BaseException:
            self._worker.close()
            raise

    def kl_swapped(self, names: Sequence[str]) -> Floats:
        return self._worker.call(_on_swapper, Swapper.kl_swapped, names, timeout_s=self._timeout_s)

    def kl_requantized(self, names: Sequence[str], ggml_type: GgmlType, importance: Importance) -> Floats:
        n_weights = sum(self._source.by_name[name].n_weights for name in names)
        own = {name: importance[name] for name in names if name in importance}
        timeout_s = self._timeout_s + n_weights / _MIN_WEIGHTS_PER_S
        return self._worker.call(
            _on_swapper, Swapper.kl_requantized, names, ggml_type, own, timeout_s=timeout_s
        )

    def rounding_errors(
        self, types: Mapping[str, Sequence[GgmlType]], importance: Importance
    ) -> dict[str, RoundingErrors]:
        return self._worker.call(rounding_errors, self._source, self._model, types, importance)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()


_swapper: Swapper


def _start(model: Model, source: Model, probe: Probe, settings: Settings) -> Overview:
    global _swapper
    _swapper = Swapper(model, source, probe, settings)
    return _swapper.overview


def _on_swapper(method: Callable[..., T], *arguments: Any) -> T:
    return method(_swapper, *arguments)

"""A context in which activations and cached values can be struck, and products watched."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes
from faultscope.engine.defence import Defence
from faultscope.engine.resident import Resident
from faultscope.engine.running.memory import Memory, by_cell
from faultscope.engine.running.sites import find_sites, is_product
from faultscope.engine.types import MAX_WINDOWS, Probe, long_passage
from faultscope.engine.windows import token_windows
from faultscope.faults.rows import ValueRow
from faultscope.faults.running import ActivationFault, CacheFault, Strike, ValueFault
from faultscope.faults.running_sites import Cache, Product, bit_in_row
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.bindings import GgmlTensor
from faultscope.llamacpp.codec import decode
from faultscope.llamacpp.graph import COMPUTE_FLAG, as_array, read_array, read_bytes, write_bytes
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.llamacpp.spans import leaf_like
from faultscope.llamacpp.watched import WatchedContext, Watcher

_N_RANGE_WINDOWS = 8
_RANGE_WINDOW_TOKENS = 128

_recorders: list[dict[ValueFault, ValueRow]] = []


class Striker(contextlib.AbstractContextManager["Striker"]):
    def __init__(
        self, resident: Resident, n_tokens: int, *, n_sequences: int = 1, loaded: LoadedModel | None = None
    ) -> None:
        """`loaded` is a faulty copy to run in place of the resident model."""
        self._resident = resident
        self.sites, self.weights = find_sites(resident), resident.weights
        self.context = WatchedContext(loaded or resident.loaded, n_tokens, n_sequences=n_sequences)
        self.memory = Memory(self.context)
        products = filter(is_product, resident.nodes)
        self._names = {product.tensor.encode(): product.tensor for product in self.sites.products}
        self._operations = {node.struct.op for node in products}

    def product_at(self, address: int) -> str | None:
        """The name of the weight that a node multiplies by, if it is a product that is not skipped."""
        node = GgmlTensor.from_address(address)
        if node.op not in self._operations or not node.flags & COMPUTE_FLAG:
            return None
        weight = GgmlTensor.from_address(node.src[0]).view_src or node.src[0]
        return self._names.get(GgmlTensor.from_address(weight).name)

    def watch_products(self, see: Callable[[str, int], None]) -> Watcher:
        return Watcher(
            lambda _, address: self.product_at(address) is not None,
            lambda _, address: see(self.product_at(address) or "", address),
        )

    def correcting(self, defence: Defence | None) -> list[Watcher]:
        """The watchers that put every product through a defence's `correct`."""
        if defence is None:
            return []
        ranges = _clean_ranges(self._resident)

        def correct(name: str, address: int) -> None:
            values = read_bytes(address).view(np.float32)
            corrected = defence.correct(name, values, *ranges[name]) if values.size else None
            if corrected is not None:
                write_bytes(address, corrected)

        return [self.watch_products(correct)]

    def striking(self, fault: ActivationFault, strikes: list[Strike]) -> Watcher:
        """The watcher that strikes a batch's first token. The last layer needs that token to want logits."""
        product = self.sites.product(fault.tensor)
        done = False

        def strike(_: int, address: int) -> None:
            nonlocal done
            done = True
            strikes.append(strike_product(fault, product, address, 0))

        return Watcher(lambda _, address: not done and self.product_at(address) == fault.tensor, strike)

    def strike_cache(self, fault: CacheFault) -> Strike:
        cache = self.sites.cache(fault.part, fault.layer)
        return strike_cell(fault, cache, self.memory.addresses[cache.tensor])

    def __exit__(self, *_: object) -> None:
        self.context.close()


@contextlib.contextmanager
def striker_on(
    resident: Resident, loaded: LoadedModel, n_tokens: int, n_sequences: int = 1
) -> Iterator[Striker]:
    """A striker of that size on the resident model, where it is kept, or else on a faulty copy."""
    if loaded is resident.loaded:
        yield kept_striker(resident, n_tokens, n_sequences)
    else:
        with Striker(resident, n_tokens, n_sequences=n_sequences, loaded=loaded) as striker:
            yield striker


@cache
def kept_striker(resident: Resident, n_tokens: int, n_sequences: int) -> Striker:
    return Striker(resident, n_tokens, n_sequences=n_sequences)


def probe_striker(resident: Resident) -> Striker:
    return kept_striker(resident, resident.probe.tokens, 1)


@cache
def _clean_ranges(resident: Resident) -> dict[str, tuple[float, float]]:
    """Each product's extremes, on another text than the probe's, or no clean value would ever lie outside."""
    length = min(
        _RANGE_WINDOW_TOKENS, resident.model.hyperparameter("context_length") or _RANGE_WINDOW_TOKENS
    )
    whole = Probe(text=long_passage(), tokens=length, windows=MAX_WINDOWS)
    windows = token_windows(resident.loaded, whole, at_least=1)
    ranges: dict[str, tuple[float, float]] = {}

    def learn(name: str, address: int) -> None:
        values, (low, high) = read_bytes(address).view(np.float32), ranges.get(name, (0.0, 0.0))
        ranges[name] = min(low, float(values.min())), max(high, float(values.max()))

    with Striker(resident, length) as striker:
        for tokens in windows[:: math.ceil(len(windows) / _N_RANGE_WINDOWS)]:
            striker.context.decode_window(tokens, [striker.watch_products(learn)])
    return ranges


@contextlib.contextmanager
def recorded_rows() -> Iterator[dict[ValueFault, ValueRow]]:
    """Collect the values that each fault meets, by whichever method it is run."""
    _recorders.append({})
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def strike_cell(fault: CacheFault, cache: Cache, address: int) -> Strike:
    """Strike one position's part of the cache at `address`."""
    data = read_bytes(address)
    cells = by_cell(address, cache, data)
    faulty, struck = strike_values(fault, cache, cells[fault.position].copy().view(np.uint8))
    cells[fault.position] = faulty.view(cells.dtype)
    write_bytes(address, data)
    return struck


def strike_product(fault: ActivationFault, product: Product, address: int, token: int) -> Strike:
    """Strike one token's part of the node at `address`, which has just been computed."""
    own = leaf_like(address)
    own.data += token * own.nb[product.token_axis]
    own.ne[product.token_axis] = 1
    data = read_bytes(ctypes.addressof(own))
    part = as_array(ctypes.addressof(own), data)
    faulty, struck = strike_values(
        fault, product, part.ravel().view(np.uint8), _expert(address, fault, token)
    )
    part[:] = faulty.view(np.float32).reshape(part.shape)
    write_bytes(ctypes.addressof(own), data)
    return struck


def _expert(address: int, fault: ActivationFault, token: int) -> int | None:
    node = GgmlTensor.from_address(address)
    if not node.src[2]:
        return None
    return int(read_array(node.src[2])[0, 0, token, fault.element // node.ne[0]])


def strike_values(
    fault: ValueFault, target: Product | Cache, row: Bytes, expert: int | None = None
) -> tuple[Bytes, Strike]:
    """One token's bytes with the fault in them, and what it hit."""
    meaning, met = bit_in_row(target.type, fault)[1], ValueRow(target.tensor, target.type, row.tobytes())
    for recorder in _recorders:
        recorder[fault] = met
    flips = met.flips_of(fault)
    faulty = flips.patched(met.data, 0)

    def value_in(data: NDArray[np.uint8]) -> float:
        return float(decode(type_by_name(target.type), data).ravel()[fault.element])

    return faulty, Strike(
        at=fault.part if isinstance(fault, CacheFault) else "activation",
        tensor=target.tensor,
        role=target.role,
        layer=target.layer,
        position=fault.position,
        step=fault.step,
        element=fault.element,
        head=fault.element // target.head_size if isinstance(target, Cache) else None,
        expert=expert,
        type=target.type,
        field=meaning.field,
        bit=fault.bit,
        bit_class=meaning.bit_class,
        rank=meaning.rank,
        n_bits_changed=flips.n_bits,
        value_before=value_in(row),
        value_after=value_in(faulty),
    )

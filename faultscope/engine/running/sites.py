"""Finding the products and the caches in llama.cpp's graph."""

import re
from collections.abc import Sequence
from functools import cache

from faultscope.engine.resident import Resident
from faultscope.faults.running_sites import Cache, Product, Sites
from faultscope.layout.bitmap import layer_of
from faultscope.layout.quants import type_by_id
from faultscope.llamacpp.graph import Node

_CACHE_NAME = re.compile(r"cache_([kv])_l(\d+)")


def is_product(node: Node) -> bool:
    return node.computed and node.op in ("MUL_MAT", "MUL_MAT_ID") and node.sources[0].base.is_weight


@cache
def find_sites(resident: Resident) -> Sites:
    products: dict[str, Product] = {}
    n_tokens = resident.probe.tokens
    for node in filter(is_product, resident.nodes):
        name = node.sources[0].base.name
        axes = [
            axis for axis in ((2,) if node.op == "MUL_MAT_ID" else (1, 2)) if node.shape[axis] == n_tokens
        ]
        if axes and name in resident.model.by_name:
            n_elements = node.shape[0] * node.shape[3 - axes[0]] * node.shape[3]
            products.setdefault(name, Product(name, n_elements, axes[0]))
    caches = find_caches(resident.nodes)
    last_layer = max(layer_of(name) or 0 for name in products)
    return Sites(resident.model.name, last_layer + 1, tuple(products.values()), tuple(caches))


def find_caches(nodes: Sequence[Node]) -> list[Cache]:
    """Find the KV caches, whose layout shows in the views that split them into heads."""
    caches: dict[str, Cache] = {}
    for node in nodes:
        name = _CACHE_NAME.fullmatch(node.base.name)
        if name and node.op == "VIEW" and node.sources[0] is node.base:
            view = node.struct
            transposed = view.nb[1] > view.nb[2]
            head_size = node.shape[2 if transposed else 0]
            found = Cache(
                tensor=name[0],
                role="key" if name[1] == "k" else "value",
                layer=int(name[2]),
                type=type_by_id(view.type).name,
                n_elements=head_size * node.shape[1],
                head_size=head_size,
                transposed=transposed,
            )
            caches.setdefault(found.tensor, found)
    return sorted(caches.values(), key=lambda each: (each.layer, each.role))

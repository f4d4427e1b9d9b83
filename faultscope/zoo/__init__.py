"""Models of known history: fetched at a pinned revision, converted if need be, quantized and cached."""

from faultscope.zoo.build import build_file
from faultscope.zoo.manifest import ManifestEntry, read_manifests
from faultscope.zoo.recipe import VARIANTS

__all__ = ["VARIANTS", "ManifestEntry", "build_file", "read_manifests"]

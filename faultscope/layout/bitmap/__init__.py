"""From an address to its meaning and back; roles; counts by class; sets of bits to draw from."""

from faultscope.layout.bitmap.addresses import parse_address
from faultscope.layout.bitmap.groups import BitGroup, BitRun, BitSet, bit_groups, bits_by_class
from faultscope.layout.bitmap.locate import BitMap, Site
from faultscope.layout.bitmap.regions import Region, regions
from faultscope.layout.bitmap.roles import layer_of, role_of
from faultscope.layout.bitmap.selectors import Selection, select

__all__ = [
    "BitGroup",
    "BitMap",
    "BitRun",
    "BitSet",
    "Region",
    "Selection",
    "Site",
    "bit_groups",
    "bits_by_class",
    "layer_of",
    "parse_address",
    "regions",
    "role_of",
    "select",
]

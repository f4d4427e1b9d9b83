"""`inspect --provenance`, apart from plain `inspect` so that it alone imports the comparison's code."""

import msgspec

from faultscope.compare.provenance.history import history
from faultscope.compare.records import TracedSummary
from faultscope.layout.bitmap.summary import Summary
from faultscope.layout.container import Model
from faultscope.report.diff.provenance import worded_provenance


def with_provenance(summary: Summary, model: Model, source: Model | None) -> TracedSummary:
    """Add a model's provenance to its summary. The values of a remote model are not read."""
    local = all(shard.source.path for shard in model.shards)
    traced = history(model, read_values=local, source=source)
    return TracedSummary(**msgspec.structs.asdict(summary), provenance=worded_provenance(traced.provenance))

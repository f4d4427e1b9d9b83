"""`check` against SHA-256 on files that llama.cpp loads, the loader's fixed cost, and the reads of a store.

The loader's cost is that of the header rules alone, a worker's start included. It grows with the vocabulary,
and not with the weights, and `check` pays it on a second core while it scans. Each file is in the page cache.
"""

import argparse
import json
import tempfile
from pathlib import Path

import psutil

from benchmarks.integrity import measured
from benchmarks.synthetic import big_model
from faultscope import check
from faultscope.integrity.examine import header_findings
from faultscope.layout.container import open_model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.sources.local import LocalFile

TARGET_RATIO = 6
TARGET_LOADER_S = 1


def _check(path: Path) -> None:
    assert check(path, strict=True).sound


def _ask_loader(path: Path) -> None:
    assert not header_findings(open_model(path))


def _into_store(path: Path) -> Path:
    """Make the file the only model of an Ollama store around it, and return its blob."""
    digest = sha256_of(LocalFile.open(path))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest = path.parent / "manifests/registry.ollama.ai/library/big/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": [layer | {"size": path.stat().st_size}]}))
    (path.parent / "blobs").mkdir()
    return path.rename(path.parent / "blobs" / f"sha256-{digest}")


def speed(path: Path) -> None:
    n_bytes = path.stat().st_size
    print(f"{n_bytes / 1e6:,.0f} MB, {open_model(path).head.n_rows:,} tokens")
    loader_s, _, _ = measured(_ask_loader, path)
    print(f"  the loader's fixed cost: {loader_s:.2f} s (target {TARGET_LOADER_S})")

    def report(label: str, file: Path) -> None:
        ours, hashing, memory = measured(_check, file)
        print(
            f"  {label}: {ours:.2f} s, {ours / hashing:.1f} times SHA-256, "
            f"{max(ours - loader_s, 0) / hashing:.1f} beyond that cost (target {TARGET_RATIO}), "
            f"{memory:.0f} MB"
        )

    report("check", path)
    report("check with a digest", _into_store(path))
    # Only Linux counts what a process reads from the page cache. A worker's reads are added when it ends.
    if hasattr(psutil.Process, "io_counters"):
        before = psutil.Process().io_counters().read_chars
        assert check(path.parent).models[0].proofs
        n_read = psutil.Process().io_counters().read_chars - before
        print(f"  the store is read {n_read / n_bytes:.2f} times, headers and the worker's imports included")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 4000], metavar="MB")
    for megabytes in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder:
            speed(big_model(Path(folder) / "model.gguf", megabytes * 10**6, loads=True))


if __name__ == "__main__":
    main()

"""Ollama stores and Hugging Face caches, laid out by hand."""

import hashlib
import json
import os

COMMIT = "c" * 40


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def add_blob(store, data):
    path = store / "blobs" / f"sha256-{sha256(data)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def manifest_of(store, layers):
    """`layers` is a list of (role, bytes)."""

    def layer(role, data):
        digest = add_blob(store, data).name.replace("-", ":")
        return {"mediaType": f"application/vnd.ollama.image.{role}", "digest": digest, "size": len(data)}

    return {"schemaVersion": 2, "layers": [layer(*each) for each in layers]}


def ollama_model(store, name, layers, under="manifests/registry.ollama.ai/library"):
    """Add the model `name:tag`, and return the paths of its blobs."""
    path = store / under / name.replace(":", "/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest_of(store, layers)))
    return [store / "blobs" / f"sha256-{sha256(data)}" for _, data in layers]


def hub_file(cache, file, data, *, repo="owner/repo", commit=COMMIT, shared=True):
    """Add a file, and return its snapshot's link. A `shared` blob links to one named by another hash."""
    folder = cache / f"models--{repo.replace('/', '--')}"
    link, blob = folder / "snapshots" / commit / file, folder / "blobs" / sha256(data)
    xet_hash = sha256(b"xet" + data)
    payload = cache / "blobs" / xet_hash[:2] / xet_hash if shared else blob
    for path in (link, blob, payload):
        path.parent.mkdir(parents=True, exist_ok=True)
    payload.write_bytes(data)
    if shared and not blob.exists():
        blob.symlink_to(os.path.relpath(payload, blob.parent))
        payload.with_suffix(".refs").write_text(f"{blob.relative_to(cache)}\n")
    link.symlink_to(os.path.relpath(blob, link.parent))
    return link

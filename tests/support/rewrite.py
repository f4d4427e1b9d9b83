"""Copies of a model with something changed, written by gguf-py."""

import gguf
import numpy as np


def rewrite(path, out, *, keys=None, tensors=lambda found: found, alignment=None, shard_tensors=0):
    """`keys` sets values, or removes those given as None. `tensors` edits a dict of (data, type) by name."""
    reader, keys = gguf.GGUFReader(path), keys or {}
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(out, architecture, split_max_tensors=shard_tensors)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in keys:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    found = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    for name, (data, kind) in tensors(found).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    first = writer.format_shard_names(out)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first

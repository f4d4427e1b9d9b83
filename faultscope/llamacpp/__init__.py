"""The only importer of llama.cpp: bindings, runtime, back end, graph, process, codecs and quantizer."""

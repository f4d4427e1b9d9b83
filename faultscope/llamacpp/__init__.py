"""The only user of llama.cpp: builds, bindings, runtime, back end, graph, process, codecs and quantizer."""

"""The parser: from a name to bytes, a header, quant blocks and the meaning of each bit."""

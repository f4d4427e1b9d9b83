"""Map, flip, measure, compare and mend the bits of GGUF model files.

The names in `__init__.pyi` are the public API, together with the fields of the results that they return.
Each is imported on first use, which keeps workers and header commands quick to start.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

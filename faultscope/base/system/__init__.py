"""Everything that differs between operating systems. No other module asks which one it runs on.

`posix` (Linux and macOS) and `windows` define the same names. `posix` says what each one means, and `windows`
only what is peculiar to it.
"""

import sys

if sys.platform == "win32":
    from faultscope.base.system import windows as system
else:
    from faultscope.base.system import posix as system

__all__ = ["system"]

"""Where the program starts."""

import signal
import sys


def run() -> None:
    # The imports take a while, and Ctrl-C has nothing to tidy up until a command runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from faultscope.base.system import system
    from faultscope.cli.main import main

    main(system.prepare_terminal(sys.argv[1:]))


if __name__ == "__main__":
    run()

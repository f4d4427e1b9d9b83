"""Where the program starts."""

import signal


def run() -> None:
    # The imports take a while, and Ctrl-C has nothing to tidy up until a command runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from faultscope.cli.main import main

    main()


if __name__ == "__main__":
    run()

"""The `sparsegan` command. It checks the usage before it imports torch."""

import argparse
import atexit
import gc
import logging
import os
import sys
from importlib import import_module
from types import ModuleType

from sparsegan import __version__
from sparsegan.config.commands import COMMANDS, check_usage
from sparsegan.utils.errors import UserError

_USER_ERROR_STATUS, _KEYBOARD_INTERRUPT_STATUS = 2, 130


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "sparsegan",
        description="Sparse (L0) adversarial attacks on image classifiers.",
        epilog="example: sparsegan attack --model timm:resnet18.a1_in1k --data samples",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    options = parser.parse_args(argv[:1])
    if options.version:
        print(__version__)
    elif options.command:
        _run_command(options.command, argv[1:])
    else:
        parser.print_help()


def _import_without_gc(name: str) -> ModuleType:
    """Import `name`, and exempt its objects from garbage collection, which would take seconds."""
    if name not in sys.modules:
        atexit.register(gc.unfreeze)  # otherwise Triton reports its frozen objects as leaks
        gc.disable()
        try:
            import_module(name)
            gc.freeze()
        finally:
            gc.enable()
    return sys.modules[name]


def _run_command(command: str, arguments: list[str]) -> None:
    """Run `command`. A user error prints one message; any other exception keeps its traceback."""
    # torch reads this on import. Operators that MPS lacks then run on the CPU.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    log = logging.getLogger("sparsegan")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        check_usage(command, arguments)
        _import_without_gc(f"sparsegan.cli.{command}").main(arguments)
    except (UserError, OSError) as error:
        if os.environ.get("SPARSEGAN_DEBUG"):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_USER_ERROR_STATUS)
    except KeyboardInterrupt:
        sys.exit(_KEYBOARD_INTERRUPT_STATUS)
    except SystemExit as exit_request:
        if hasattr(exit_request, "advice"):  # jobs.signals.Interrupted, whose module imports torch
            print(exit_request.advice, file=sys.stderr)
        raise

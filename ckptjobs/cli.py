"""The command line. Only the chosen command's module is imported, and its flags come from its options class."""

import argparse
import difflib
import gc
import os
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, get_origin

from ckptjobs import jobs
from ckptjobs.core import VERSION, exits
from ckptjobs.core.errors import Refusal, log

if TYPE_CHECKING:
    from ckptjobs.core.options import Options

# Each of these commands is a module with an `Options` class and `main(options)`, which gives the exit status.
_MANIFEST = {
    "init": "write a starting manifest for a checkpoint folder",
    "run": "convert a manifest's pending items on this machine",
    "submit": "send a manifest's pending items to Slurm",
    "status": "show the state of each item",
    "logs": "print an item's log",
    "skip": "accept a failed, refused or missed item as it is",
    "cancel": "cancel a manifest's queued and running items",
}
_TOOLS = {
    "inspect": "describe a checkpoint from its headers",
    "diff": "compare two checkpoints tensor by tensor",
    "verify": "check an output against its receipt",
}
COMMANDS = {
    **{name: jobs.module_name(name) for name in jobs.JOBS},
    **{name: f"ckptjobs.batch.commands.{name}" for name in _MANIFEST},
    **{name: f"ckptjobs.tools.{name}" for name in _TOOLS},
}


def _overview() -> str:
    lines = ["usage: ckptjobs COMMAND [options]    (COMMAND --help lists them; --version)"]
    for title, group in (("jobs", jobs.JOBS), ("manifests", _MANIFEST), ("tools", _TOOLS)):
        lines += ["", f"{title}:", *(f"  {name:18}{summary}" for name, summary in group.items())]
    return "\n".join([*lines, "", "exit status: 0 done, 1 a difference or a machine's failure, 2 refused"])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(self.prog.split()[-1], message, f"See `{self.prog} --help`.")


def _parse(command: str, about: str | None, kind: "type[Options]", words: Sequence[str]) -> "Options":
    from ckptjobs.core.options import flag

    parser = _Parser(f"ckptjobs {command}", description=about, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in kind.in_order():
        field = kind.model_fields[name]
        settings: dict[str, Any] = {"help": kind.meaning(name).replace("%", "%%")}
        if field.annotation is bool:
            settings["action"] = "store_true"
        elif get_origin(field.annotation) is tuple:
            settings["action"] = "append"
        if flags := kind.flags_of(name):
            parser.add_argument(*flags, dest=name, **settings)
        else:
            parser.add_argument(name, metavar=name.upper(), nargs=None if field.is_required() else "?", **settings)
    known, rest = parser.parse_known_args(words)
    extra = kind.from_other_flags(rest) if rest else {}
    if extra is None:
        word = rest[0].partition("=")[0]
        nearest = difflib.get_close_matches(word, list(map(flag, kind.spellings())), 1)
        fix = f"Did you mean {nearest[0]}?" if nearest else f"See `ckptjobs {command} --help`."
        raise Refusal(word, f"{command} has no such option", fix)
    if twice := extra.keys() & vars(known).keys():
        raise Refusal(flag(min(twice)), f"{rest[0]} was given beside it", "Give all such flags in one way.")
    return kind.of(vars(known) | extra)


def _dispatch(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"ckptjobs {VERSION}" if "--version" in words else _overview())
        return exits.DONE if words else exits.REFUSED
    command = words[0]
    if command not in COMMANDS:
        nearest = difflib.get_close_matches(command, COMMANDS, 1)
        fix = f"Did you mean {nearest[0]}?" if nearest else "See `ckptjobs --help`."
        raise Refusal(command, "there is no such command", fix)
    module = import_module(COMMANDS[command])
    options: Any = _parse(command, module.__doc__, module.Options, words[1:])
    if command in jobs.JOBS:
        jobs.run(command, options)
        return exits.DONE
    return int(module.main(options))


def main(words: Sequence[str]) -> int:
    """Run one command in this process and give its exit status."""

    def work() -> int:
        try:
            status = _dispatch(words)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        return status

    with exits.as_a_program():
        status, message = exits.outcome(work)
        if message:
            log.error("%s", message)
    return status


def program() -> NoReturn:
    with suppress(ValueError, OSError):  # a checkpoint has a file for each rank, and reopening them is slow
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.set_threshold(100_000)  # imports and plans make many objects and few cycles
    status = main(sys.argv[1:])
    gc.freeze()  # Python need not search them on its way out
    sys.exit(status)

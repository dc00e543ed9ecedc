"""The command line. Only the chosen command's module is imported, and its flags come from its options class."""

import argparse
import difflib
import gc
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, get_origin

from ckptjobs import jobs, storage
from ckptjobs.core import VERSION, exits
from ckptjobs.core.errors import Refusal, log

if TYPE_CHECKING:
    from ckptjobs.core.options import Options

# Each of these commands is a module with an `Options` class and `main(options)`, which gives the exit status.
_MANIFEST = {
    "init": "write a starting manifest for a checkpoint folder, or add a run to one",
    "run": "convert a manifest's pending items on this machine",
    "submit": "send a manifest's pending items to Slurm",
    "status": "show the state of each item",
    "history": "list past attempts and troubles, with their reasons",
    "logs": "print an item's log",
    "redo": "convert one item again, even a pruned one",
    "skip": "accept an item, or a run's trouble, as it is",
    "cancel": "cancel a manifest's queued and running items",
}
_TOOLS = {
    "inspect": "describe a checkpoint from its headers",
    "diff": "compare two checkpoints tensor by tensor",
    "verify": "check an output, or all of a manifest's, against the receipt",
    "families": "list the Megatron model families, or print one as YAML",
}
_GENERAL = ("convert", "average", "migrate")
COMMANDS = {
    **{name: jobs.module_name(name) for name in jobs.JOBS},
    **{name: f"ckptjobs.batch.commands.{name}" for name in _MANIFEST},
    **{name: f"ckptjobs.tools.{name}" for name in _TOOLS},
    "verify": "ckptjobs.batch.commands.verify",  # it takes a manifest too
}


def _overview() -> str:
    lines = [
        "usage: ckptjobs convert IN OUT [--origin-hf-dir ORIGIN] [--to hf|megatron|dcp] [options]",
        "       ckptjobs COMMAND [options]    (COMMAND --help lists them; --version)",
    ]
    groups = {
        "start here": {name: jobs.JOBS[name] for name in _GENERAL} | _TOOLS,
        "manifests, for converting each new save on Slurm or here": _MANIFEST,
        "jobs of one kind": {name: summary for name, summary in jobs.JOBS.items() if name not in _GENERAL},
    }
    for title, group in groups.items():
        lines += ["", f"{title}:", *(f"  {name:18}{summary}" for name, summary in group.items())]
    return "\n".join([*lines, "", "exit status: 0 done, 1 a difference or a machine's failure, 2 refused"])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(self.prog.split()[-1], message, f"See `{self.prog} --help`.")


class _Once(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: Any, *_: Any) -> None:
        before = vars(given).setdefault(self.dest, value)
        if before != value:
            raise Refusal(self.option_strings[0], f"it is given twice, as {before} and as {value}", "Give it once.")


def _placeholder(kind: "type[Options]", field: str) -> str:
    """What stands for the field's value in the help: DIR for --input-dir."""
    return field.rpartition("_")[2].upper() if kind.flags_of(field) else field.upper()


def _usage(command: str, kind: "type[Options]") -> str:
    words = [f"ckptjobs {command}"]
    for field, info in kind.model_fields.items():
        if not kind.flags_of(field):
            words.append(field.upper() if info.is_required() else f"[{field.upper()}]")
    for field in filter(kind.flags_of, kind.sections()["required"]):
        words.append(f"{kind.flags_of(field)[0]} {_placeholder(kind, field)}")
    usage = " ".join([*words, "[options]"])
    short = "IN OUT" if "output_dir" in kind.short_form else "IN [IN ...] --output-dir DIR"
    return f"{usage}\n       ckptjobs {command} {short} [options]" if kind.short_form else usage


def _parser(command: str, about: str | None, kind: "type[Options]") -> _Parser:
    parser = _Parser(
        f"ckptjobs {command}",
        usage=_usage(command, kind),
        description=about,
        epilog=f"example:\n  ckptjobs {command} {kind.example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        add_help=False,
    )
    parser._negative_number_matcher = re.compile(r"-\.?[0-9]")  # so that `--weights -1,2` has a value
    for title, fields in kind.sections().items():
        group = parser.add_argument_group(title)
        for field in fields:
            info = kind.model_fields[field]
            settings: dict[str, Any] = {"help": kind.meaning(field).replace("%", "%%")}
            if info.annotation is bool:
                settings["action"] = "store_true"
            else:
                settings["action"] = "append" if get_origin(info.annotation) is tuple else _Once
                settings["metavar"] = _placeholder(kind, field)
            if kind.flags_of(field):
                group.add_argument(*kind.flags_of(field), dest=field, **settings)
            else:
                group.add_argument(field, nargs=None if info.is_required() else "?", **settings)
    group.add_argument("-h", "--help", action="help", help="Show this.")
    return parser


def _parse(command: str, about: str | None, kind: "type[Options]", words: Sequence[str]) -> "Options":
    from ckptjobs.core.options import flag

    known, rest = _parser(command, about, kind).parse_known_args(words)
    values, see_help = vars(known), f"See `ckptjobs {command} --help`."
    unfilled = [field for field in kind.short_form if field not in values]
    while rest and not rest[0].startswith("-"):
        if not unfilled:
            raise Refusal(rest[0], "unexpected argument", f"Put quotes around a value that has spaces. {see_help}")
        if get_origin(kind.model_fields[unfilled[0]].annotation) is tuple:
            values.setdefault(unfilled[0], []).append(rest.pop(0))
        else:
            values[unfilled.pop(0)] = rest.pop(0)
    extra = kind.from_other_flags(rest) if rest else {}
    if extra is None:
        word = rest[0].partition("=")[0]
        nearest = difflib.get_close_matches(word, list(map(flag, kind.spellings())), 1)
        raise Refusal(word, f"{command} has no such option", f"Did you mean {nearest[0]}?" if nearest else see_help)
    if twice := extra.keys() & values.keys():
        raise Refusal(flag(min(twice)), f"{rest[0]} was given beside it", "Give all such flags in one way.")
    return kind.of(values | extra)


def _dispatch(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"ckptjobs {VERSION}" if "--version" in words else _overview())
        return exits.DONE if words else exits.REFUSED
    command = words[0].lower()
    if command not in COMMANDS:
        nearest = difflib.get_close_matches(command, COMMANDS, 1)
        fix = f"Did you mean {nearest[0]}?" if nearest else "See `ckptjobs --help`."
        raise Refusal(words[0], "there is no such command", fix)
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
    storage.raise_open_file_limit()
    threading.stack_size(2 << 20)  # a slow file system gets dozens of threads, and stacks count against `ulimit -v`
    gc.set_threshold(100_000)  # imports and plans make many objects and few cycles
    status = main(sys.argv[1:])
    gc.freeze()  # Python need not search them on its way out
    sys.exit(status)

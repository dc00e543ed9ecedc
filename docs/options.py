"""Prints options.md from the commands' own fields: `python docs/options.py > docs/options.md`."""

from importlib import import_module

from ckptjobs.cli import COMMANDS
from ckptjobs.core.options import JobOptions

INTRODUCTION = """\
# Options

Each option is a flag, a manifest key under `options` and a keyword of `ckptjobs.convert`: `--origin-hf-dir` is
`origin_hf_dir` in the last two. Bold ones are required. `docs/options.py` writes this page from the code."""


def table(kind, names):
    rows = ["| option | meaning |", "|---|---|"]
    for name in names:
        spelt = ", ".join(f"`{text}`" for text in kind.flags_of(name)) or f"`{name.upper()}`"
        rows.append(f"| {f'**{spelt}**' if kind.model_fields[name].is_required() else spelt} | {kind.meaning(name)} |")
    return "\n".join(rows)


def page():
    sections = [INTRODUCTION, "## Every job", table(JobOptions, JobOptions.model_fields)]
    for command, home in COMMANDS.items():
        module = import_module(home)
        own = [
            name
            for names in module.Options.sections().values()
            for name in names
            if not (issubclass(module.Options, JobOptions) and name in JobOptions.model_fields)
        ]
        sections += [f"## {command}", " ".join(module.__doc__.split("\n\n")[0].split()), table(module.Options, own)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    print(page(), end="")

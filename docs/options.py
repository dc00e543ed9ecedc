"""Prints options.md from the commands' own fields: `python docs/options.py > docs/options.md`."""

from importlib import import_module

from ckptjobs.cli import COMMANDS
from ckptjobs.core.options import JobOptions

INTRODUCTION = """\
# Options

Each option is a flag, a manifest key under `options` and a keyword of `ckptjobs.convert`: `--origin-hf-dir` is
`origin_hf_dir` in the last two. Bold ones are required. `docs/options.py` writes this page from the code."""


def rows_of(kind):
    """Each option's row of a table, by its field."""
    rows = {}
    for names in kind.sections().values():
        for name in names:
            spelt = ", ".join(f"`{text}`" for text in kind.flags_of(name)) or f"`{name.upper()}`"
            rows[name] = (
                f"| {f'**{spelt}**' if kind.model_fields[name].is_required() else spelt} | {kind.meaning(name)} |"
            )
    return rows


def table(rows):
    return "\n".join(["| option | meaning |", "|---|---|", *rows])


def page():
    """An option that means what it means for `convert` is only named."""
    of_every_job, of_convert = rows_of(JobOptions), rows_of(import_module(COMMANDS["convert"]).Options)
    sections = [INTRODUCTION, "## Every job", table(of_every_job.values())]
    for command, home in COMMANDS.items():
        module = import_module(home)
        kind, rows, shared = module.Options, rows_of(module.Options), []
        if issubclass(kind, JobOptions):
            rows = {name: row for name, row in rows.items() if name not in of_every_job}
            shared = [name for name, row in rows.items() if command != "convert" and row == of_convert.get(name)]
        sections += [f"## {command}", " ".join(module.__doc__.split("\n\n")[0].split())]
        sections.append(table(row for name, row in rows.items() if name not in shared))
        if shared:
            sections.append(f"As for `convert`: {', '.join(f'`{kind.flags_of(name)[0]}`' for name in shared)}.")
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    print(page(), end="")

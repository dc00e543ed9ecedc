"""Adding a run to a manifest's text. Its comments, its encoding and its line ends stay."""

import codecs
import json
import textwrap
from pathlib import Path

import yaml

from ckptjobs.batch import manifest
from ckptjobs.core.errors import Refusal

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def with_run(data: bytes, path: Path, entry: str) -> bytes:
    """`entry` is the run's YAML, from its name on. The result is read again, and must differ by that run alone."""
    before = manifest.parse(data, path).runs
    mark = next(filter(data.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark, "utf-8")
    text = data[len(mark) :].decode(encoding)
    changed = mark + _inserted(text, entry).encode(encoding)
    after = manifest.parse(changed, path).runs
    if len(after) != len(before) + 1 or any(after[name].variants != run.variants for name, run in before.items()):
        raise Refusal(path, "its layout leaves no plain place for another run", "Add the run by hand.")
    return changed


def _inserted(text: str, entry: str) -> str:
    root = next(node for node in yaml.compose_all(text, yaml.BaseLoader) if isinstance(node, yaml.MappingNode))
    runs = next(value for key, value in root.value if key.value == "runs")
    first_key = runs.value[0][0].start_mark
    if runs.flow_style:
        flat = json.dumps(yaml.load(entry, yaml.BaseLoader), ensure_ascii=False)[1:-1]
        return f"{text[: first_key.index]}{flat}, {text[first_key.index :]}"
    lines = text[: runs.end_mark.index].splitlines(keepends=True)
    while not lines[-1].strip() or lines[-1].startswith("#"):  # these belong to what follows
        lines.pop()
    head, newline = "".join(lines), "\r\n" if "\r\n" in text else "\n"
    block = textwrap.indent(entry, " " * first_key.column).replace("\n", newline)
    return head + ("" if head.endswith(("\n", "\r")) else newline) + block + text[len(head) :]

"""Adding a run to a manifest's text. Its comments and its line ends stay."""

import json
import textwrap
from pathlib import Path

import yaml

from ckptjobs.batch import manifest
from ckptjobs.core.errors import Refusal


def with_run(data: bytes, path: Path, entry: str) -> bytes:
    """`entry` is the run's YAML, from its name on. The result is read again, and must differ by that run alone."""
    before = manifest.parse(data, path).runs
    try:
        changed = _inserted(data.decode(), entry).encode()
    except UnicodeDecodeError:
        raise Refusal(path, "a run can be added only to a file in UTF-8", "Save it as UTF-8.") from None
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

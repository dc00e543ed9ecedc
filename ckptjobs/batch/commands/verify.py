"""Check an output's files against its receipt, and on request its values and that it loads. Takes a manifest too."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from ckptjobs import storage
from ckptjobs.batch import manifest
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.status import survey
from ckptjobs.batch.status.item_status import ItemStatus
from ckptjobs.core import exits, options
from ckptjobs.core.errors import Refusal, log
from ckptjobs.engine import receipt
from ckptjobs.hf.file_names import CONFIG
from ckptjobs.storage.location import Location
from ckptjobs.tools.verify import Findings, complaint, examine


class Options(options.Options):
    example = "hf/dense --values"

    output: Annotated[options.Folder, options.Positional]
    """A folder that ckptjobs wrote, or a manifest, for all its outputs."""
    values: bool = False
    """Also look for NaN and infinite values, and for weights that all equal the origin's."""
    load: bool = False
    """Also load it in transformers and run a forward pass, on a GPU if there is one."""
    trust_remote_code: bool = False
    """Let the model's own Python code run for --load."""
    only: str | None = None
    """Of a manifest, check the outputs of this run alone."""
    json_: bool = False
    """Print JSON."""


def _examined(folder: Location, chosen: Options) -> Findings:
    return examine(folder, values=chosen.values, load=chosen.load, trust_remote_code=chosen.trust_remote_code)


def _entry(folder: Location, findings: Findings) -> dict[str, Any]:
    return {"ok": not findings.faults, "output": str(folder), **asdict(findings)}


def _of_item(row: ItemStatus, chosen: Options) -> dict[str, Any]:
    """One output that cannot be read does not stop the others."""
    try:
        findings = _examined(row.item.output, chosen)
    except (Refusal, OSError) as error:
        findings = Findings(0, [row.verdict.reason or str(error)], [])
    return row.item.placeholders | _entry(row.item.output, findings)


def verified(chosen: Options) -> dict[str, Any]:
    if isinstance(chosen.output, Path) and storage.is_file(chosen.output) and chosen.output.name != receipt.NAME:
        seen = survey.take(Ledger(manifest.load(chosen.output)), chosen.only)
        outputs = [_of_item(row, chosen) for row in seen.rows if row.should_have_output]
        return {"ok": all(entry["ok"] for entry in outputs), "outputs": outputs}
    if chosen.only is not None:
        raise Refusal("--only", f"this option is for a manifest, and {chosen.output} is none", "Leave it out.")
    names = storage.names(storage.followed(chosen.output))
    if chosen.load and receipt.NAME in names and CONFIG not in names:
        raise Refusal(chosen.output, "it is no Hugging Face model, so transformers cannot load it", "Leave out --load.")
    return _entry(chosen.output, _examined(chosen.output, chosen))


def main(chosen: Options) -> int:
    result = verified(chosen)
    outputs = result.get("outputs", [result])
    faulty = [entry for entry in outputs if not entry["ok"]]
    for entry in faulty:
        log.error("%s", complaint(entry["output"], entry["faults"]))
    if chosen.json_:
        print(json.dumps(result, indent=2))
    elif "outputs" in result:
        print(f"{len(outputs) - len(faulty)} of {len(outputs)} outputs are as they were written")
    return exits.FAILED if faulty else exits.DONE

"""Show the state of each item. The exit status is 1 if one has failed, was refused or was missed."""

import json

from ckptjobs.batch import manifest, report, survey
from ckptjobs.batch.commands.shared import OnManifest
from ckptjobs.batch.ledger import Ledger
from ckptjobs.core import exits


class Options(OnManifest):
    json_: bool = False
    """Print a JSON list with an object for each item."""


def main(options: Options) -> int:
    seen = survey.take(Ledger(manifest.load(options.manifest)))
    print(json.dumps(report.entries(seen), indent=2) if options.json_ else report.status(seen))
    return exits.FAILED if seen.troubles else exits.DONE

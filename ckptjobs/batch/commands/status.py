"""Show the state of each item. The exit status is 1 if anything needs you, whichever rows are shown."""

import json
from typing import Annotated, get_args

from pydantic import AfterValidator

from ckptjobs.batch import manifest
from ckptjobs.batch.commands.shared import OnSomeRuns
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.status import metrics, report, survey
from ckptjobs.batch.status.item_status import State
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Texts


def _states(texts: tuple[str, ...]) -> tuple[str, ...]:
    states = tuple(state.strip().lower() for text in texts for state in text.split(","))
    if not set(states) <= set(get_args(State)):
        raise ValueError(f"a state is one of {', '.join(get_args(State))}")
    return states


class Options(OnSomeRuns):
    example = "nightly.yaml --only dense --state failed,refused"

    state: Annotated[Texts, AfterValidator(_states)] = ()
    """Show only the rows in these states, separated by commas."""
    all: bool = False
    """Show pruned items too. JSON always has them."""
    json_: bool = False
    """Print a JSON list with an object for each item."""
    prometheus: bool = False
    """Print metrics for the node exporter's textfile collector."""


def main(options: Options) -> int:
    if options.prometheus and (options.json_ or options.state):
        raise Refusal("--prometheus", "this cannot go with --json or --state", "Leave one out.")
    seen = survey.take(Ledger(manifest.load(options.manifest)), options.only)
    seen.ledger.remember_saves()
    if options.prometheus:
        print(metrics.text(seen))
    elif options.json_:
        print(json.dumps(report.entries(seen, options.state), indent=2))
    else:
        print(report.status(seen, options.state, options.all))
    return exits.FAILED if seen.troubles else exits.DONE

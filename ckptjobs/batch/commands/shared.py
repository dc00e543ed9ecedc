"""What the commands on an existing manifest have in common."""

from typing import Annotated

from ckptjobs.core.options import Flags, LocalPath, Options, Positional


class OnManifest(Options):
    example = "nightly.yaml"

    manifest: Annotated[LocalPath, Positional]
    """The manifest's YAML file."""


class OnRun(OnManifest):
    example = "nightly.yaml dense 2000"

    run: Annotated[str, Positional]
    """The run's name in the manifest."""


class OnSomeRuns(OnManifest):
    only: Annotated[str | None, Flags(("--run",))] = None
    """Take the items of this run, and no others."""


class Starting(OnSomeRuns):
    retry: bool = False
    """Take failed and refused items too, though nothing about them has changed."""
    dry_run: bool = False
    """Plan each run's newest item, and fail as its job would. Show the items and the space that they need, and
    change nothing."""

"""The typed blocks of a manifest."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ckptjobs.core.yaml_tree import has_control
from ckptjobs.engine.receipt import Iteration

# Options that we set ourselves -> the key that does what the user is after, if there is one.
_NOT_EXTRA = {
    **dict.fromkeys(["job-name", "output", "error", "open-mode", "signal", "wrap", "wait", "chdir", "clusters"]),
    **dict.fromkeys(["test-only", "parsable", "quiet", "dependency"]),
    "array": "tasks",
    "ntasks": "tasks_per_node",
    "ntasks-per-node": "tasks_per_node",
    "nodes": "nodes",
    "time": "time",
    "cpus-per-task": "cpus",
}


def _line(text: str) -> str:
    if not text or has_control(text):
        raise ValueError("it must be one line of text")
    return text


def _seconds(value: object) -> int:
    """Read a time limit as sbatch does: a bare number is minutes, and `a:b` is minutes and seconds."""
    match = re.fullmatch(r"(?:([0-9]{1,3})-)?([0-9]{1,6}(?::[0-9]{1,2}){0,2})", str(value))
    if match:
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        if seconds := int(match[1] or 0) * 86400 + sum(map(int.__mul__, parts, units)):
            return seconds
    raise ValueError("a time limit is above zero, and written like 90 (minutes), 4:00:00 or 1-12:00:00")


def _memory(value: str) -> str:
    if not (match := re.fullmatch(r"([0-9]{1,9}) ?(?:([KMGT])I?B?)?", value.upper())):
        raise ValueError("memory is written like 8G or 500M")
    return match[1] + (match[2] or "")


def _sbatch_options(options: dict[str, str | None]) -> dict[str, str | None]:
    options = {key.removeprefix("--").replace("_", "-"): value for key, value in options.items()}
    for key in options:
        if not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            raise ValueError(f"{key!r} is not the long name of an sbatch option")
        if key in _NOT_EXTRA:
            instead = f"; use slurm.{_NOT_EXTRA[key]}" if _NOT_EXTRA[key] else ""
            raise ValueError(f"sbatch's --{key} is not for a manifest to set{instead}")
    return options


Line = Annotated[str, AfterValidator(_line)]
Count = Annotated[int, Field(ge=1, lt=10**18)]


class Block(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Slurm(Block):
    partition: Line | None = None
    account: Line | None = None
    gpus: Annotated[int, Field(ge=0)] = 0
    cpus: Count = 4
    mem: Annotated[str, AfterValidator(_memory)] | None = None
    seconds: Annotated[int, BeforeValidator(_seconds)] = Field(default=3600, alias="time")
    max_parallel: Count | None = None
    retries: Annotated[int, Field(ge=0, le=100)] = 2
    tasks: Annotated[int, Field(ge=1, le=1000)] = 1
    nodes: Count = 1
    tasks_per_node: Count = 1
    extra: Annotated[dict[str, Line | None], AfterValidator(_sbatch_options)] = {}

    @property
    def ranks(self) -> int:
        return self.nodes * self.tasks_per_node

    def under(self, other: "Slurm") -> "Slurm":
        """These settings, with those that `other` gives laid over them."""
        given = {name: getattr(other, name) for name in other.model_fields_set}
        return self.model_copy(update=given | {"extra": self.extra | other.extra})


class Container(Block):
    runtime: Literal["apptainer", "podman", "docker", "pyxis"]
    image: Line
    args: tuple[Line, ...] = ()

    @property
    def image_is_file(self) -> bool:
        return self.runtime in ("apptainer", "pyxis")


class Keep(Block):
    last: Count = 1
    every: Count | None = None


class Verify(Block):
    values: bool = False
    load: bool = False


class Range(Block):
    every: Count = 1
    start: Annotated[int, Field(ge=0)] = Field(default=0, alias="from")

    def __contains__(self, iteration: Iteration) -> bool:
        return isinstance(iteration, int) and iteration >= self.start and iteration % self.every == 0

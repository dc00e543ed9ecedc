"""Starting the worker for an item: its order, and the `srun` and container words in front of it."""

import json
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import submitit

from ckptjobs import storage
from ckptjobs.batch import worker
from ckptjobs.batch.ledger import Ending, provenance
from ckptjobs.batch.manifest.contents import SaveDigest
from ckptjobs.batch.manifest.items import Item
from ckptjobs.batch.task import container
from ckptjobs.core import interpreter
from ckptjobs.core.errors import Refusal
from ckptjobs.storage.location import Location, Url, relative
from ckptjobs.trainers.save import Save

PREEMPTED = "Slurm stopped the conversion, as it does when it preempts a job"


def _only_stopped(reports: dict[Ending, str]) -> bool:
    return all(reason.startswith("stopped by SIGTERM") for reason in reports.values())


def how_it_ended(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _hub_folders() -> dict[str, Path]:
    """Where the Hub's client keeps its token and its cache, by the variables that say so."""
    from huggingface_hub import constants

    return {name: storage.real(Path(getattr(constants, name))) for name in ("HF_HOME", "HF_HUB_CACHE")}


def _on_disk(places: Iterable[Location]) -> list[Path]:
    return [place for place in places if isinstance(place, Path)]


def _linked_files(folder: Path) -> list[Path]:
    paths = (folder / name for name in storage.names(folder))
    return [path for path in paths if storage.is_link(path) and storage.is_file(path)]


@dataclass(frozen=True)
class Launch:
    item: Item
    save: Save
    attempt: str
    share: int | None
    replacing: bool
    on_slurm: bool
    source: SaveDigest | None = None

    def run(self) -> tuple[Ending, str]:
        """Run the worker, or a worker for each rank, and give the worst ending."""
        box = self.item.run.container
        if box and box.runtime == "docker" and self.on_slurm and self._gpus() and self.item.run.slurm.nodes > 1:
            cause = "Docker must be told each node's GPUs, and Slurm names only those of the first"
            raise Refusal(box.runtime, cause, "Use one node, or another runtime.")
        if box and box.runtime != "pyxis" and not shutil.which(box.runtime):
            fix = "Add it to the PATH from which you submit, in the crontab too, and pass --retry."
            raise Refusal(box.runtime, f"this container runtime is not on PATH on {socket.gethostname()}", fix)
        words = [*self._python(), "-u", "-m", "ckptjobs.batch.worker", self._order().text()]
        reports: dict[Ending, str] = {}
        environment = os.environ | self._credentials[1]
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment) as child:
            try:
                for line in child.stdout or ():
                    text = line.decode(errors="replace")
                    if text.startswith(worker.REPORT):
                        reports.setdefault(*json.loads(text.removeprefix(worker.REPORT)))
                    elif text.strip():
                        print(text, end="", flush=True)
            except BaseException:
                child.terminate()
                child.communicate()
                raise
        if self._is_a_step and child.returncode == 128 + signal.SIGTERM and _only_stopped(reports):
            return "failed", PREEMPTED
        for worst in ("refused", "different", "failed"):
            if worst in reports:
                return worst, reports[worst]
        if child.returncode or not reports:
            return "failed", f"the conversion {how_it_ended(child.returncode)}; see its log"
        return "done", ""

    @property
    def _ranks(self) -> int:
        return self.item.run.slurm.ranks if self.on_slurm else 1

    @property
    def _is_a_step(self) -> bool:
        """With `GraceTime`, Slurm signals a preempted job's steps long before it signals the job's script."""
        box = self.item.run.container
        return self._ranks > 1 or bool(box and box.runtime == "pyxis")

    @property
    def _home(self) -> Location:
        """The save's folder. Its last names stay as they are, link or not, because they tell the iteration."""
        home, root = self.save.home, self.save.root
        if not self.item.run.container:
            return home
        return storage.real(root) / relative(home, root) if root else storage.real(home)

    @property
    def _uses_hub(self) -> bool:
        return self.item.variant.uses_hub or any(url.scheme == "hf" for url in self._urls)

    @property
    def _urls(self) -> list[Url]:
        places = (self.save.home, self.item.output, *self.item.variant.folders.values())
        return [place for place in places if isinstance(place, Url)]

    @cached_property
    def _credentials(self) -> tuple[dict[str, Path], dict[str, str]]:
        """For a container: files by their variables, and variables. The latter must stay off every command line."""
        files: dict[str, Path] = {}
        variables: dict[str, str] = {}
        for url in {url.scheme: url for url in self._urls}.values() if self.item.run.container else ():
            own_files, own_variables = storage.store_of(url).credentials()
            files |= {name: storage.real(path) for name, path in own_files.items() if storage.is_file(path)}
            variables |= own_variables
        return files, variables

    def _order(self) -> worker.Order:
        item, run = self.item, self.item.run
        # A link on the way to a folder may have no counterpart in a container.
        paths = {name: storage.real(path) if run.container else path for name, path in item.variant.folders.items()}
        paths |= {"input_dir": self._home, "output_dir": storage.real(item.output)}
        digest = container.image_digest(run.container) if run.container and self.share is None else None
        umask = os.umask(0o022)  # it can be read only by setting it
        os.umask(umask)
        return worker.Order(
            job=run.job,
            options={**item.variant.options, **{name: str(path) for name, path in paths.items()}}
            | {"force": self.replacing}
            | item.save_options(self.save),
            batch=provenance.stamp(item, self.save, self.attempt, digest, self.source),
            share=None if self.share is None else (self.share, run.slurm.tasks),
            verify=run.verify.model_dump() if run.verify else None,
            environment=self._environment(),
            umask=umask,
        )

    def _environment(self) -> dict[str, str]:
        run = self.item.run
        values: dict[str, object] = {**_hub_folders()} if run.container and self._uses_hub else {}
        values |= self._credentials[0]
        if self._ranks > 1:
            with socket.socket() as probe:  # we are on the job's first node, as rank 0 will be
                probe.bind(("", 0))
                values["MASTER_PORT"] = probe.getsockname()[1]
            values["MASTER_ADDR"] = submitit.JobEnvironment().hostnames[0]
            values |= {"WORLD_SIZE": self._ranks, "LOCAL_WORLD_SIZE": run.slurm.tasks_per_node}
        return {name: str(value) for name, value in values.items()}

    def _python(self) -> list[str]:
        """The words that start Python where the conversion runs."""
        item, box, root = self.item, self.item.run.container, self.save.root
        words = []
        if self._is_a_step:
            words = ["srun", "--export=ALL", "--kill-on-bad-exit=1", f"--ntasks={self._ranks}"]
            words.append(f"--cpus-per-task={item.run.slurm.cpus}")  # srun does not inherit this
        if not box:
            return [*words, *interpreter.PYTHON]
        files, variables = self._credentials
        read = _on_disk([self._home, *map(storage.real, item.variant.folders.values())])
        written = _on_disk([storage.real(item.output).parent, *(_hub_folders().values() if self._uses_hub else ())])
        for folder in written:
            storage.make_folder(folder)
        run_files = [storage.real(root), *_linked_files(storage.real(root))] if isinstance(root, Path) else []
        mounts = container.mounts([*run_files, *read, *files.values()], read, written)
        return [*words, *container.command(box, mounts, self._gpus(), variables.keys()), "python", "-I"]

    def _gpus(self) -> str | None:
        if self.on_slurm:
            return os.environ.get("SLURM_JOB_GPUS")
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
        return chosen if chosen and storage.exists(Path("/dev/nvidiactl")) else None

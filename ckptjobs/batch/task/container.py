"""The command line that runs the worker in a container, with the mounts that its paths need."""

import hashlib
import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptjobs import storage
from ckptjobs.batch.manifest.settings import Container
from ckptjobs.core import exits
from ckptjobs.core.errors import Refusal

_MOST_HOPS = 40  # Linux's own limit on links in one path
_UNFIT = ',:"\\\n'
_UNFIT_FOR_PYXIS = "$` \t"  # it puts mounts in a shell's double quotes, and before 0.24 splits them at blanks
_PASSED = ("SLURM_PROCID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES", "HF_*", "NCCL_*", "GLOO_*")


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    writable: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{'rw' if self.writable else 'ro'}"


def mounts(inputs: Sequence[Path], searched: Iterable[Path], writable: Iterable[Path]) -> list[Mount]:
    """Mounts under which `inputs` read as they do outside, as does every link below the `searched` folders.

    Outer folders come first, so that an input inside a writable folder is read-only, and the reverse.
    """
    found = {path: Mount(path, path) for path in map(storage.real, filter(storage.exists, inputs))}
    found |= {path: Mount(path, path, writable=True) for path in map(storage.real, writable)}
    for path in [*filter(storage.exists, inputs), *_links(searched)]:
        _reach(path, found)
    return sorted(found.values(), key=lambda mount: mount.target.parts)


def _leads_somewhere(link: Path) -> bool:
    try:
        return storage.exists(link)
    except OSError as error:
        if not exits.is_user_error(error):  # as a loop of links is
            raise
        return False


def _links(folders: Iterable[Path]) -> Iterator[Path]:
    """The links below these folders that lead somewhere, and those below where they lead."""
    left, seen = list(map(storage.real, folders)), set()
    while left:
        folder = left.pop()
        if folder in seen or not os.access(folder, os.R_OK):
            continue
        seen.add(folder)
        for name in storage.names(folder):
            path = folder / name
            if storage.is_link(path):
                if not _leads_somewhere(path):
                    continue
                yield path
            if storage.is_dir(path) and not folder.is_relative_to(storage.real(path)):
                left.append(storage.real(path))


def _reach(path: Path, found: dict[Path, Mount]) -> None:
    """Follow the path as the container would, and mount what it would not find."""

    def visible(place: Path) -> bool:
        return any(parent in found for parent in (place, *place.parents))

    here, rest, hops = Path("/"), list(path.parts[1:]), 0
    while rest and hops <= _MOST_HOPS:
        name = rest.pop(0)
        step = here.parent if name == ".." else here / name
        if not storage.is_link(step):
            here = step
        elif visible(here):
            here, rest, hops = Path("/"), [*storage.link_target(step).parts[1:], *rest], hops + 1
        else:  # the container lacks this link, so what it leads to is mounted in its place
            here = step.joinpath(*rest)
            break
    if not visible(here):
        if storage.is_file(here) and not storage.is_link(here) and len(here.parts) > 3:
            here = here.parent  # one mount serves all the blobs of a Hub cache
        found[here] = Mount(storage.real(here), here)


def image_digest(container: Container) -> str:
    """Of the image as this node has it now."""
    if container.image_is_file:
        require_image(container)
        digest = hashlib.sha256()
        with open(container.image, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return f"sha256:{digest.hexdigest()}"
    inspect = [container.runtime, "image", "inspect", "--format={{.Id}}", container.image]
    if subprocess.run(inspect, capture_output=True).returncode:
        subprocess.run([container.runtime, "pull", "--quiet", container.image])
    if (answer := subprocess.run(inspect, capture_output=True, text=True)).returncode:
        raise OSError(f"{container.runtime} neither has nor can pull {container.image} ({answer.stderr.strip()})")
    return f"sha256:{answer.stdout.strip().removeprefix('sha256:')}"


def require_image(container: Container) -> None:
    if container.image_is_file and not storage.is_file(Path(container.image)):
        fix = "Build an image that has ckptjobs installed, or fix `container.image`."
        raise Refusal(container.image, f"{container.runtime} needs the image as a file, and there is none here", fix)


def command(container: Container, mounted: Sequence[Mount], gpus: str | None, passed: Iterable[str] = ()) -> list[str]:
    """The words before the container's own command; for pyxis, these are flags of `srun`.

    `gpus` is None for none, `all`, or their numbers on this node.
    `passed` are further variables that the container gets.
    """
    unfit = _UNFIT + (_UNFIT_FOR_PYXIS if container.runtime == "pyxis" else "")
    for path in (str(path) for mount in mounted for path in (mount.source, mount.target)):
        if wrong := next((sign for sign in unfit if sign in path), None):
            fix = "Rename the folder, or run without `container`."
            raise Refusal(path, f"{container.runtime} cannot mount a path with {wrong!r} in it", fix)
    if container.runtime == "apptainer":
        flags = ["--no-eval", "--pwd=/", *(["--nv"] if gpus else []), *(f"--bind={mount}" for mount in mounted)]
        return ["apptainer", "exec", *flags, *container.args, container.image]
    if container.runtime == "pyxis":
        flags = [f"--container-image={container.image}", f"--container-mounts={','.join(map(str, mounted))}"]
        flags += ["--container-workdir=/", "--no-container-mount-home", "--no-container-entrypoint"]
        devices = [] if gpus else ["--export=ALL,NVIDIA_VISIBLE_DEVICES=void", "--container-env=NVIDIA_VISIBLE_DEVICES"]
        return [*flags, *devices, *container.args]
    names = [name for name in _PASSED if "*" not in name] + sorted(passed)
    names += sorted(name for name in os.environ for stem in _PASSED if "*" in stem and name.startswith(stem[:-1]))
    flags = ["--rm", "--network=host", "--ipc=host", "--entrypoint=", *(f"--volume={mount}" for mount in mounted)]
    if container.runtime == "podman":
        flags += ["--device=nvidia.com/gpu=all"] if gpus else []
    else:  # Docker's daemon is root, and stands outside the job's limits
        flags += [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]
        if gpus:
            flags.append("--gpus=all" if gpus == "all" else f'--gpus="device={gpus}"')
        else:  # where NVIDIA's runtime is the default, the image's own value would give it other jobs' GPUs
            flags.append("--env=NVIDIA_VISIBLE_DEVICES=void")
        names.remove("CUDA_VISIBLE_DEVICES")
    return [container.runtime, "run", *flags, *(f"--env={name}" for name in names), *container.args, container.image]

"""The command line that runs the worker in a container, with the mounts that its paths need."""

import hashlib
import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptjobs.batch.settings import Container
from ckptjobs.core.errors import Refusal

_MOST_HOPS = 40  # Linux's own limit on links in one path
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
    found = {path.resolve(): Mount(path.resolve(), path.resolve()) for path in inputs if path.exists()}
    found |= {path.resolve(): Mount(path.resolve(), path.resolve(), writable=True) for path in writable}
    for path in [*inputs, *_links(searched)]:
        if path.exists():
            _reach(path, found)
    return sorted(found.values(), key=lambda mount: mount.target.parts)


def _links(folders: Iterable[Path]) -> Iterator[Path]:
    left, seen = [folder.resolve() for folder in folders], set()
    while left:
        if (folder := left.pop()) not in seen and folder.is_dir() and os.access(folder, os.R_OK):
            seen.add(folder)
            for path in folder.iterdir():
                if path.is_symlink():
                    yield path
                if path.is_dir() and not folder.is_relative_to(path.resolve()):
                    left.append(path.resolve())


def _reach(path: Path, found: dict[Path, Mount]) -> None:
    """Follow the path as the container would, and mount what it would not find."""

    def visible(place: Path) -> bool:
        return any(parent in found for parent in (place, *place.parents))

    here, rest, hops = Path("/"), list(path.parts[1:]), 0
    while rest and hops <= _MOST_HOPS:
        step = here.parent if (name := rest.pop(0)) == ".." else here / name
        if not step.is_symlink():
            here = step
        elif visible(here):
            here, rest, hops = Path("/"), [*(here / step.readlink()).parts[1:], *rest], hops + 1
        else:  # the container lacks this link, so what it leads to is mounted in its place
            here = step.joinpath(*rest)
            break
    if not visible(here):
        if here.is_file() and not here.is_symlink() and len(here.parts) > 3:
            here = here.parent  # one mount serves all the blobs of a Hub cache
        found[here] = Mount(here.resolve(), here)


def image_digest(container: Container) -> str:
    """Of the image as this node has it now."""
    if container.image_is_file:
        require_image(container)
        with open(container.image, "rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    inspect = [container.runtime, "image", "inspect", "--format={{.Id}}", container.image]
    if subprocess.run(inspect, capture_output=True).returncode:
        subprocess.run([container.runtime, "pull", "--quiet", container.image])
    if (answer := subprocess.run(inspect, capture_output=True, text=True)).returncode:
        raise OSError(f"{container.runtime} neither has nor can pull {container.image} ({answer.stderr.strip()})")
    return f"sha256:{answer.stdout.strip().removeprefix('sha256:')}"


def require_image(container: Container) -> None:
    if container.image_is_file and not os.path.isfile(container.image):
        fix = "Build it as docs/containers.md says, or mend `container.image`."
        raise Refusal(container.image, f"{container.runtime} needs the image as a file, and there is none here", fix)


def command(container: Container, mounted: Sequence[Mount], gpus: str | None) -> list[str]:
    """The words before the container's own command; for pyxis, these are flags of `srun`.

    `gpus` is None for none, `all`, or their numbers on this node.
    """
    for path in (str(path) for mount in mounted for path in (mount.source, mount.target)):
        if wrong := next((sign for sign in ',:"\\\n' if sign in path), None):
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
    names = [name for name in _PASSED if "*" not in name]
    names += sorted(name for name in os.environ for stem in _PASSED if "*" in stem and name.startswith(stem[:-1]))
    flags = ["--rm", "--network=host", "--ipc=host", "--entrypoint=", *(f"--volume={mount}" for mount in mounted)]
    if container.runtime == "podman":
        flags += ["--device=nvidia.com/gpu=all"] if gpus else []
    else:  # Docker's daemon is root, and stands outside the job's limits
        flags += [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]
        flags += ["--gpus=all" if gpus == "all" else f'--gpus="device={gpus}"'] if gpus else []
        names.remove("CUDA_VISIBLE_DEVICES")
    return [container.runtime, "run", *flags, *(f"--env={name}" for name in names), *container.args, container.image]

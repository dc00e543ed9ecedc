"""List the model types whose Megatron layout we know, or print one's family as YAML, to start your own from."""

from typing import Annotated

from ckptjobs.core import options
from ckptjobs.models import families


class Options(options.Options):
    example = "qwen3 > my_family.yaml"

    name: Annotated[str | None, options.Positional] = None
    """The model type to print, with all that it extends written out."""


def main(chosen: Options) -> int:
    if chosen.name is None:
        print("\n".join(families.model_types()))
    else:
        print(families.as_yaml(families.named(chosen.name, "families")), end="")
    return 0

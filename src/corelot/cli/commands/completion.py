"""`corelot completion`."""

from typing import Literal

from corelot.cli.main import app_for
from corelot.cli.output import OK

# The generated script only defines a function. This makes it work both from $fpath and sourced.
_ZSH_ENTRY = """\
if [[ $funcstack[1] = _corelot ]]; then _cyclopts_corelot "$@"
else compdef _cyclopts_corelot corelot; fi"""


def completion(shell: Literal["bash", "zsh", "fish"], /) -> int:
    """Print the script with which a shell completes commands, flags and files.

    For example:

      corelot completion bash > ~/.local/share/bash-completion/completions/corelot
      corelot completion zsh > "${fpath[1]}/_corelot"
      corelot completion fish > ~/.config/fish/completions/corelot.fish
    """
    print(app_for(None).generate_completion(prog_name="corelot", shell=shell))
    if shell == "zsh":
        print(_ZSH_ENTRY)
    return OK

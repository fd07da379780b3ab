"""vk completion, and the answers to a shell or to kubectl when the user presses Tab.

The scripts are click's. Its answers are adapted, as they lose the flag of `--context=x` and cannot
follow the colons in a cloud's name for a context.
"""

import logging
import os
import re
import shlex
import sys
from typing import NoReturn

import click
from click import shell_completion
from click.shell_completion import BashComplete, CompletionItem, FishComplete, ZshComplete

VARIABLE = "_VK_COMPLETE"  # The scripts set it to SHELL_complete.
# The last line for kubectl, which says whether the shell should offer files.
KUBECTL_FILES, KUBECTL_NO_FILES = ":0", ":4"
_BASH_BREAK = re.compile("[=:]+")


def rejoin(pieces: list[str]) -> list[str]:
    """Restore the words of a command line, which bash splits at each `=` and `:`."""
    words: list[str] = []
    after_break = False
    for piece in pieces:
        is_break = bool(_BASH_BREAK.fullmatch(piece))
        if words and (is_break or after_break):
            words[-1] += piece
        else:
            words.append(piece)
        after_break = is_break
    return words


class _WholeWords(shell_completion.ShellComplete):
    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """Return what may replace the whole word, so with the flag of `--flag=value`."""
        flag = re.match(r"(-[^=]*=)?", incomplete)
        assert flag
        return [
            CompletionItem(flag[0] + item.value, help=item.help) if item.type == "plain" else item
            for item in super().get_completions(args, incomplete)
        ]


class _Zsh(_WholeWords, ZshComplete):
    pass


class _Fish(_WholeWords, FishComplete):
    pass


class _Bash(_WholeWords, BashComplete):
    def get_completion_args(self) -> tuple[list[str], str]:
        """Return the words before the cursor, and the word at it."""
        before, last = super().get_completion_args()
        *args, incomplete = rejoin([*before, last])
        return args, incomplete

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """Return what may follow the word's last `=` or `:`, since bash replaces only that."""
        kept = len(incomplete) - len(_BASH_BREAK.split(incomplete)[-1])
        return [
            CompletionItem(shlex.quote(item.value[kept:]), item.type)
            for item in super().get_completions(args, incomplete)
        ]


SHELLS = {"bash": _Bash, "zsh": _Zsh, "fish": _Fish}


@click.command()
@click.argument("shell", metavar="SHELL", type=click.Choice(list(SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that lets SHELL (bash, zsh or fish) complete commands, flags, peerings,
    namespaces and contexts.

    Load it from the shell's start-up file. `kubectl vk` needs only kubectl's own completion.

    \b
    Examples:
      vk completion fish | source
      source <(vk completion bash)
      source <(vk completion zsh)
    """
    click.echo(SHELLS[shell](context.find_root().command, {}, "vk", VARIABLE).source())


def answer_shell(root: click.Command, shell: str) -> NoReturn:
    """Print the suggestions for the command line that the shell's script has passed, and exit."""
    _silence()
    _exit_with(SHELLS[shell](root, {}, "vk", VARIABLE).complete())


def answer_kubectl(root: click.Command, words: list[str]) -> NoReturn:
    """Print the suggestions for the last of the words after `kubectl vk`, and exit."""
    _silence()
    *args, incomplete = words or [""]
    completer = shell_completion.ShellComplete(root, {}, "kubectl vk", VARIABLE)
    items = completer.get_completions(args, incomplete)
    lines = [item.value for item in items if item.type == "plain"]
    _exit_with("\n".join([*lines, KUBECTL_FILES if len(lines) < len(items) else KUBECTL_NO_FILES]))


def _silence() -> None:
    """Keep vk's log and a credential plugin's questions away from the user's prompt."""
    logging.disable()
    sys.stdin = None


def _exit_with(answer: str) -> NoReturn:
    click.echo(answer)
    os._exit(0)  # An orderly exit would wait for a DNS lookup that is stuck in its thread.

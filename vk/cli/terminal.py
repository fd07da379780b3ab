"""Progress and questions. Both go to standard error, leaving standard output for the result."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import click

from vk.cli import output

if TYPE_CHECKING:
    from rich.progress import Progress

    from vk.install.changes import Change


class Steps:
    """Prints each step. On a terminal, it also shows how long the latest has been running."""

    def __init__(self) -> None:
        self._spinner: Progress | None = None
        self._first = True
        self._agreed: set[Change] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pause()

    def __call__(self, step: str) -> None:
        self.pause()
        click.echo(output.pastable(step), err=True)
        # During the first step, a kubeconfig's plugin may ask for a password.
        if sys.stderr.isatty() and not self._first:
            from rich.console import Console
            from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

            columns = SpinnerColumn(), TimeElapsedColumn()
            self._spinner = Progress(*columns, console=Console(stderr=True), transient=True)
            self._spinner.add_task("", total=None)
            self._spinner.start()
        self._first = False

    def pause(self) -> None:
        """Stop the spinner, so that something else can be printed."""
        if self._spinner:
            self._spinner.stop()
            self._spinner = None

    def ask(self, question: str) -> None:
        """Ask a question, and end the command unless the user agrees."""
        self.pause()
        # asyncio's handler would hold a Ctrl-C back until the question is answered.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            click.confirm(question, abort=True, err=True)
        finally:
            signal.signal(signal.SIGINT, previous)

    def show(self, changes: Sequence[Change], *, ask: bool, hint: str = "") -> None:
        """Print the changes. With `ask`, have a user at a terminal confirm any new removal."""
        lines = [f"  {output.plain(each.text)}" for each in changes]
        self("\n".join(["This run will:", *lines]) if lines else "This run changes no option")
        if removals := {each for each in changes if each.removes} - self._agreed:
            if hint:
                self(hint)
            if ask and sys.stdin.isatty():
                self.ask("Remove these?")
            self._agreed |= removals

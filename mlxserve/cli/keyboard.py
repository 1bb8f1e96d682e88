"""Reading a terminal's keyboard."""

import contextlib
import os
import select
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

import click


def read_message() -> str | None:
    try:
        click.echo()
        lines = [input("> ")]
        while sys.stdin.isatty() and select.select([sys.stdin], [], [], 0.02)[0]:  # the rest of a paste
            lines.append(input())
        return "\n".join(lines).strip()
    except (EOFError, KeyboardInterrupt):
        click.echo()
        return None


@contextlib.contextmanager
def on_enter(action: Callable[[], None]) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    keyboard, over = sys.stdin.fileno(), threading.Event()

    def watch() -> None:
        while not over.is_set():
            if select.select([keyboard], [], [], 0.05)[0] and os.read(keyboard, 1) in (b"\n", b"\r"):
                action()

    before, watcher = termios.tcgetattr(keyboard), threading.Thread(target=watch, daemon=True)
    tty.setcbreak(keyboard)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)
        watcher.join(1)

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
    """A typed line, or all the lines of a paste. None after Ctrl-D or Ctrl-C."""
    try:
        click.echo()
        lines = [input("> ")]
        while sys.stdin.isatty() and select.select([sys.stdin], [], [], 0.02)[0]:  # the rest of a paste
            lines.append(input())
        return "\n".join(lines).lstrip("\n").rstrip()
    except (EOFError, KeyboardInterrupt):
        click.echo()
        return None


@contextlib.contextmanager
def on_enter(action: Callable[[], None]) -> Iterator[None]:
    """While the block runs, call `action` from another thread whenever Enter is pressed."""
    if not sys.stdin.isatty():
        yield
        return
    keyboard, is_over = sys.stdin.fileno(), threading.Event()

    def watch() -> None:
        while not is_over.is_set():
            if select.select([keyboard], [], [], 0.05)[0] and os.read(keyboard, 1) in (b"\n", b"\r"):
                action()

    watcher = threading.Thread(target=watch, daemon=True)
    earlier_mode = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, earlier_mode)
        watcher.join(1)

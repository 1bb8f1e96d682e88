"""Running an agent as a shell would: it gets the terminal and its signals, and its exit status is ours."""

import signal
import subprocess
from collections.abc import Mapping, Sequence

from mlxserve.errors import MlxserveError

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)  # the terminal sends these to the agent too
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)


def run_in_foreground(words: Sequence[str], environment: Mapping[str, str]) -> int:
    process: subprocess.Popen[bytes] | None = None
    missed: list[int] = []  # signals that came before the agent had started

    def on_signal(number: int, _frame: object) -> None:
        if process is None:
            missed.append(number)
        elif number in _PASSED_ON:
            process.send_signal(number)

    # A handler rather than SIG_IGN, which the agent would inherit. What nohup ignores stays ignored.
    caught = [n for n in (*_FROM_THE_KEYBOARD, *_PASSED_ON) if signal.getsignal(n) is not signal.SIG_IGN]
    before = {number: signal.signal(number, on_signal) for number in caught}
    try:
        process = subprocess.Popen(words, env=environment)
        for number in missed:
            process.send_signal(number)
        status = process.wait()
    except OSError as error:
        raise MlxserveError(f"Cannot run {words[0]}: {error.strerror}.") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status  # as a shell reports death by a signal

"""The thread that owns MLX. It acts on commands, and answers with notices."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

import mlx.core as mx

from mlxserve.core.events import AnswerDelta, Failed, Finished, ReasoningDelta
from mlxserve.engine.commands import (
    Admit,
    Cancel,
    Command,
    Died,
    EndThinking,
    EngineOutput,
    GenerationRequest,
    Load,
    RequestEvent,
    Save,
    Stop,
    Unload,
)
from mlxserve.engine.pool import ModelPool
from mlxserve.engine.sequence import Sequence
from mlxserve.errors import EngineFailure, MlxserveError, as_request_error, first_line
from mlxserve.runner import memory
from mlxserve.system import macos

log = logging.getLogger(__name__)

# Waking the event loop takes the GIL from the step, so very fast steps share one wake-up.
_SECONDS_BETWEEN_DELIVERIES = 0.025
_MOST_PREWARMS = 4


class EngineCore:
    def __init__(self, deliver: Callable[[list[EngineOutput]], None]) -> None:
        self.heartbeat = 0
        self.pool = ModelPool(self._flush)
        self._deliver = deliver
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="mlx", daemon=True)
        self._outbox: list[EngineOutput] = []
        self._next_delivery = 0.0
        self._waiting: deque[Sequence] = deque()
        self._prewarms: deque[GenerationRequest] = deque(maxlen=_MOST_PREWARMS)
        self._awake = macos.KeepAwake()
        self._status_is_due = self._save_is_due = self._unload_is_due = self._stopping = False

    def start(self) -> None:
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def stop(self, timeout: float) -> None:
        self.send(Stop())
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._take_commands()
                self._admit()
                self.pool.tick()
                if time.monotonic() >= self._next_delivery:
                    self._flush()
            self._wind_down()
        except MlxserveError as error:
            self._deliver([*self._outbox, Died(error)])
        except BaseException as error:
            log.exception("The engine stopped")
            self._deliver([*self._outbox, Died(EngineFailure(f"The engine stopped: {first_line(error)}"))])
        finally:
            self._awake.release()
            mx.clear_streams()  # left to the thread's own teardown, this can abort an exiting process

    def _rows(self) -> list[Sequence]:
        return [
            *self._waiting,
            *(row for scheduler in self.pool.schedulers.values() for row in scheduler.rows),
        ]

    def _take_commands(self) -> None:
        if self._commands.empty() and not self._rows():
            self._flush()
            if self._prewarms:
                self._enqueue(self._prewarms.pop())
                return
            self._rest()
            self._handle(self._commands.get())
        while not self._commands.empty():
            self._handle(self._commands.get())

    def _rest(self) -> None:
        """Chores, each given up as soon as a command comes."""
        if self._save_is_due and all(self._commands.empty() for _ in self.pool.save()):
            self._save_is_due = False
        if self._unload_is_due and self._commands.empty():
            self._unload_is_due = False
            self.pool.unload_all()
        if self._commands.empty():
            self._awake.release()
            memory.release()
        self._status_is_due = True
        self._flush()

    def _handle(self, command: Command) -> None:
        match command:
            case Load(model):
                self.pool.load(model)
                self._status_is_due = True
            case Admit(job) if job.is_prewarm:
                self._prewarms.append(job)
            case Admit(job):
                self._save_is_due = self._unload_is_due = False
                self._awake.hold()
                self._suspend_prewarming()
                self._enqueue(job)
            case Cancel(job_id):
                if row := self._find(job_id):
                    row.finish("cancelled")
                    self._waiting = deque(other for other in self._waiting if other is not row)
            case EndThinking(job_id, cause):
                if row := self._find(job_id):
                    row.job.processor.end_thinking(cause)
            case Save():
                self._save_is_due = True
            case Unload():
                self._unload_is_due = True
            case Stop():
                self._stopping = True

    def _enqueue(self, job: GenerationRequest) -> None:
        try:
            self._waiting.append(Sequence(job, self._notify))
        except Exception as error:  # such as nonsense in a model's generation_config.json
            self._notify(RequestEvent(job.id, Failed(as_request_error(error))))

    def _find(self, job_id: str) -> Sequence | None:
        return next((row for row in self._rows() if row.job.id == job_id), None)

    def _admit(self) -> None:
        """In order of arrival, so that a request for another model is not passed over for ever."""
        while self._waiting and not self._stopping:
            row = self._waiting[0]
            try:
                if not row.done and not self.pool.admit(row):
                    return
            except Exception as error:
                row.fail(error)
                memory.probe()
            self._waiting.popleft()
            self._status_is_due = True

    def _suspend_prewarming(self) -> None:
        """What it has computed goes into the cache, and it carries on from there later."""
        for row in self._rows():
            if row.job.is_prewarm and not row.done:
                row.done = True
                self._prewarms.append(row.job)

    def _wind_down(self) -> None:
        for row in self._rows():
            row.finish("cancelled")
        self.pool.tick()
        self.pool.unload_all()

    def _notify(self, notice: RequestEvent) -> None:
        self._outbox.append(notice)
        if isinstance(notice.event, Finished | Failed):
            self._flush()

    def _flush(self) -> None:
        """Deliver now. Unless that included text, the next event may go out at once."""
        self.heartbeat += 1
        notices, self._outbox = self._outbox, []
        has_text = any(
            isinstance(getattr(notice, "event", None), ReasoningDelta | AnswerDelta) for notice in notices
        )
        if self._status_is_due:
            self._status_is_due = False
            notices.insert(0, self.pool.status())
        if notices:
            self._deliver(notices)
        self._next_delivery = time.monotonic() + _SECONDS_BETWEEN_DELIVERIES if has_text else 0.0

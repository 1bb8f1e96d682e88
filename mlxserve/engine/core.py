"""The engine's loop, on the one thread that may use MLX: take commands, admit, step, and report."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from mlxserve.core.events import Failed, Finished
from mlxserve.engine.commands import (
    AddRequest,
    CacheCleared,
    Cancel,
    ClearCache,
    Command,
    Died,
    EndThinking,
    EngineOutput,
    GrammarAnswer,
    Request,
    Save,
    Stop,
    Unload,
)
from mlxserve.engine.device import Device
from mlxserve.engine.generate.grammars import Grammars
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.engine.generate.scheduler import GrammarQuery
from mlxserve.engine.generate.step import Step
from mlxserve.engine.outbox import Outbox
from mlxserve.engine.pool import ModelPool
from mlxserve.engine.residents import EncoderResident, LanguageResident, Residency
from mlxserve.engine.sizes import Workspace
from mlxserve.engine.time_share import TimeShare
from mlxserve.errors import EngineFailure, MlxserveError, as_request_error, first_line
from mlxserve.models.spec import OpenModel

log = logging.getLogger(__name__)

SECONDS_BEFORE_REST = 3.0
"""An agent's next request often comes sooner, and would have to get its buffers and wake the Mac anew."""
_MAX_PREWARMS = 4
_AUTOCOMPLETE_PRIORITY = 16  # a model that completes code gets this many times the time of any other
_MOVING_MEMORY = ""
"""The party that shares the thread's time with the models, each of which goes by its key."""


class EngineCore:
    def __init__(self, device: Device, deliver: Callable[[list[EngineOutput]], None]) -> None:
        self.heartbeat: int | None = None
        """A number that changes with each step or slice of work, and is None while the engine is idle."""
        self.pool = ModelPool(device)
        self._device = device
        self._commands: queue.Queue[Command] = queue.Queue()
        self._outbox = Outbox(deliver)
        self._grammars = Grammars(self.send)
        self._prewarms: deque[tuple[GenerationRequest, OpenModel]] = deque(maxlen=_MAX_PREWARMS)
        self._prewarming: tuple[GenerationRequest, OpenModel] | None = None
        self._time_share = TimeShare[str]()
        self._turns = 0
        self._save_is_due = self._is_stopping = False
        self._clearings_due = 0
        self._thread = threading.Thread(target=self._run, name="mlx", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def stop(self, timeout: float) -> None:
        self.send(Stop())
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            while not self._is_stopping:
                self._take_commands()
                if not (self._serve() or self._do_idle_work()):
                    self._wait_for_a_command()
            self._wind_down()
        except MlxserveError as error:
            self._outbox.put(Died(error))
        except BaseException as error:
            log.exception("The engine stopped")
            self._outbox.put(Died(EngineFailure(f"The engine stopped: {first_line(error)}")))
        finally:
            self._outbox.flush()
            self._device.close()

    def _serve(self) -> bool:
        """Run one model's step, or one slice of encoding or of moving memory. False if there was no work."""
        self._turns += 1
        self.heartbeat = self._turns
        self._route_outputs()
        if self._clearings_due and self.pool.clear_cache():
            self._clearings_due -= 1
            self._outbox.put(self.pool.status())
            self._outbox.put(CacheCleared())
            return True
        self.pool.allot_memory()
        for party in self._time_share.in_order([_MOVING_MEMORY, *self.pool.residents]):
            began, priority = time.perf_counter(), self._priority_of(party)
            if self._give_turn_to(party):
                self._time_share.charge(party, (time.perf_counter() - began) / priority)
                return True
        return False

    def _priority_of(self, party: str) -> int:
        resident = self.pool.residents.get(party)
        running = resident.scheduler.running.values() if isinstance(resident, LanguageResident) else ()
        return _AUTOCOMPLETE_PRIORITY if any(each.request.is_autocomplete for each in running) else 1

    def _give_turn_to(self, party: str) -> bool:
        resident = self.pool.residents.get(party)
        if isinstance(resident, LanguageResident):
            return resident.residency is Residency.LOADED and self._step(resident)
        return self._encode(resident) if isinstance(resident, EncoderResident) else self._move_memory()

    def _step(self, model: LanguageResident) -> bool:
        scheduler, runner = model.scheduler, model.runner
        began = time.perf_counter()
        if not (step := scheduler.schedule(Workspace(model.sizes, lambda: self.pool.ledger.free_bytes()))):
            return False
        if step.may_be_slow:
            self._outbox.flush()
        try:
            result = runner.execute(step, partial(self._is_called_off, step)).result()
        except Exception as error:
            if len(step.chunks) > 1 or len(step.draws) > 1:
                log.warning("A batch failed, and its requests go on one by one: %s", first_line(error))
            elif not isinstance(error, MlxserveError):
                log.exception("A step failed")
            scheduler.fail_step(step, error)
            self._route_outputs()
            runner.recover(error)
        else:
            scheduler.update(step, result, time.perf_counter() - began)
        if step.is_prefill or step.frees:
            self.pool.shrink_cache()
        if step.frees or step.restores:
            # Most stores and restores take one slice, and should not have to wait for a long pass.
            self.pool.advance_cache()
            self._outbox.put(self.pool.status())
        self._route_outputs()
        return True

    def _is_called_off(self, step: Step) -> bool:
        """Whether commands that are yet to be taken will cancel all the step's requests."""
        with self._commands.mutex:
            commands = list(self._commands.queue)
        if self._prewarming and self._prewarming[0].id in step.request_ids:
            return any(map(_suspends_prewarming, commands))
        return Stop() in commands or all(Cancel(request_id) in commands for request_id in step.request_ids)

    def _move_memory(self) -> bool:
        if not self.pool.move_memory():
            return False
        self._outbox.put(self.pool.status())
        self._route_outputs()
        return True

    def _encode(self, encoder: EncoderResident) -> bool:
        was_in_a_pass = encoder.is_in_a_pass
        if was_in_a_pass:
            self._outbox.flush()  # a layer may be slow, so deliver what is ready first
        if not self.pool.encode_slice(encoder):
            return False
        if not (was_in_a_pass and encoder.is_in_a_pass):
            self._outbox.put(self.pool.status())
        self._route_outputs()
        return True

    def _route_outputs(self) -> None:
        for request_id, output in self.pool.take_outputs():
            if isinstance(output, GrammarQuery):
                self._grammars.ask(request_id, output)
                continue
            self._outbox.put_event(request_id, output)
            if isinstance(output, Finished | Failed):
                self._grammars.close(request_id)
        self._outbox.flush_if_due()

    def _take_commands(self) -> None:
        """Handle the queued commands, and wait briefly for grammar masks that were just asked for."""
        while (timeout := self._grammars.seconds_to_wait) > 0 or not self._commands.empty():
            try:
                self._handle(self._commands.get(timeout=max(0.0, timeout)))
            except queue.Empty:
                return

    def _wait_for_a_command(self) -> None:
        if self._is_stopping:
            return
        if self._is_idle:
            self._outbox.put(self.pool.status())
        self._outbox.flush()
        self.heartbeat = None
        try:
            command = self._commands.get(timeout=SECONDS_BEFORE_REST if self._is_idle else None)
        except queue.Empty:
            self._device.rest()
            self._outbox.put(self.pool.status())
            self._outbox.flush()
            command = self._commands.get()
        self.heartbeat = self._turns
        self._handle(command)

    def _handle(self, command: Command) -> None:
        if _suspends_prewarming(command):
            self._suspend_prewarming()
        match command:
            case AddRequest(GenerationRequest(is_prewarm=True) as request, model):
                self._prewarms.append((request, model))
            case AddRequest(request, model):
                self._device.wake()
                if isinstance(model, LanguageModel):
                    self._save_is_due = False
                self._add(request, model)
            case Cancel(request_id):
                self.pool.cancel(request_id)
            case EndThinking() | GrammarAnswer():
                self._pass_to_scheduler(command)
            case Save():
                self._save_is_due = True
            case ClearCache():
                self._prewarms.clear()
                self._clearings_due += 1
            case Unload(name):
                self.pool.release(name)
            case Stop():
                self._is_stopping = True

    def _add(self, request: Request, model: OpenModel) -> None:
        try:
            self.pool.add(request, model)
            if (
                isinstance(request, GenerationRequest)
                and isinstance(model, LanguageModel)
                and request.grammar
            ):
                self._grammars.start(request.id, request.grammar, model.matchers)
        except EngineFailure:
            raise
        except Exception as error:
            if not isinstance(error, MlxserveError):
                log.exception("%s failed", request.id)
            if found := self.pool.find(request.id):
                scheduler, sequence = found
                scheduler.fail(sequence, error)
            else:
                self._outbox.put_event(request.id, Failed(as_request_error(error)))

    def _pass_to_scheduler(self, command: EndThinking | GrammarAnswer) -> None:
        if not (found := self.pool.find(command.request_id)):
            return
        scheduler, sequence = found
        match command:
            case EndThinking(cause=cause):
                scheduler.end_thinking(sequence, cause)
            case GrammarAnswer(masks=masks, error=error):
                self._grammars.mark_answered(sequence.id)
                if error:
                    scheduler.fail(sequence, error)
                else:
                    scheduler.set_grammar_masks(sequence, masks)

    @property
    def _is_idle(self) -> bool:
        return not any(resident.has_requests for resident in self.pool.residents.values())

    def _do_idle_work(self) -> bool:
        """With no request running, start a prewarm or write to the disk cache. False if neither was due."""
        if not self._is_idle or self._is_stopping:
            return False
        self._outbox.flush()
        if self._prewarms:
            self._prewarming = self._prewarms.pop()
            self.pool.prewarm(*self._prewarming)
        elif self._save_is_due:
            self._save_is_due = self.pool.save_slice()
        else:
            self._prewarming = None
            return False
        return True

    def _suspend_prewarming(self) -> None:
        """Stop a prewarm for a real request. Its tokens are cached, so it resumes from there later."""
        if self._prewarming and (found := self.pool.find(self._prewarming[0].id)):
            scheduler, sequence = found
            scheduler.cancel(sequence)
            self._prewarms.append(self._prewarming)

    def _wind_down(self) -> None:
        """Cancel every request, store what they computed, and unload the models, which saves their caches."""
        for sequence in self.pool.sequences():
            self.pool.cancel(sequence.id)
        loaded = [model for model in self.pool.models if model.residency is Residency.LOADED]
        for model in loaded:
            while self._step(model) or self.pool.advance_cache():
                pass
        for model in loaded:
            while model.residency is Residency.LOADED:
                model.unload_slice()
        self._route_outputs()


def _suspends_prewarming(command: Command) -> bool:
    match command:
        case AddRequest(GenerationRequest(is_prewarm=True)):
            return False
        case AddRequest(model=LanguageModel()) | ClearCache() | Unload() | Stop():
            return True
    return False

"""Lets the GPU choose among each kernel's candidates.

A launcher has a table. It names the parts that can vary on their own, usually one to a kernel, and lists a few
candidates for each, the default first. A candidate is a dict of numbers and strings, which only the launcher reads:
tiles, warps, stages, or the name of a design. Any candidate of one part must work with any of another.

    table = {
        "walk": [{"TILE": 64, "num_warps": 4}, {"TILE": 32, "num_warps": 2}],
        "gradients": [{"design": "replay"}, {"design": "store"}],
    }
    choice = choose(SelectiveTrial, table, inputs._asdict(), dt_softplus=options.dt_softplus)
    grid(walk, programs)(..., **choice["walk"])

The tensors' types, their sizes other than rows and length, and the options make the class of shape. The table must
follow from that class alone. A process keeps its first answer for a class, so forward and backward just ask alike.
The operator's `Trial` makes random problems in that class.

The answer is the first of: a pinned or resumed choice, another rank's, the cache's, and a search. The search runs the
whole operator and changes one part at a time, so each candidate costs the compilation of its own kernels only. Meta
tensors, the interpreter and NPUs get the defaults, which must therefore fit every GPU.
"""

import contextlib
import functools
import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton

from ssm_megatron import platforms
from ssm_megatron.capture import is_capturing
from ssm_megatron.ops.backends import BackendError, choices
from ssm_megatron.ops.backends.choices import VARIABLE, Candidate, Choice, Key, Policy, Record, logger
from ssm_megatron.ops.backends.triton import trials
from ssm_megatron.ops.backends.triton.platform import INTERPRETED
from ssm_megatron.ops.backends.triton.trials import Shape, Tensors, Trial
from ssm_megatron.parallel import board

Table = Mapping[str, Sequence[Candidate]]
Timer = Callable[[Callable[[], object]], float]

SECONDS = 90  # after which a search starts no more candidates
FEWEST_TIMED_CHANNELS = 256  # a narrower call's time is the host's
_GAIN = 0.995  # a smaller one is noise

_lock = threading.Lock()
_trial = threading.local()


def choose(trial: type[Trial], table: Table, tensors: Tensors, **options: Any) -> Choice:
    """One candidate for each part of `table`."""
    if (tried := getattr(_trial, "choice", None)) is not None:
        return {part: tried.get(part, candidates[0]) for part, candidates in table.items()}
    x, policy = tensors["x"], choices.policy()
    assert x is not None
    if not policy.enabled or (timer := timer_for(x.device)) is None:
        return defaults(table)
    call = x.device, Shape.of(trial, tensors, options)
    if call not in policy.used:
        with _lock:
            if call not in policy.used:
                policy.used[call] = _decide(policy, table, *call, timer)
    return policy.used[call].choice


def nth(table: Table, index: int) -> Choice:
    """Each part's candidate at `index`, or its last."""
    return {part: candidates[min(index, len(candidates) - 1)] for part, candidates in table.items()}


def defaults(table: Table) -> Choice:
    return nth(table, 0)


def timer_for(device: torch.device) -> Timer | None:
    return _gpu_seconds if platforms.of(device).tunes_kernels and not INTERPRETED else None


def setting_of(device: torch.device) -> str:
    """All that a choice depends on besides the shape."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, Triton {triton.__version__}, kernels {_source_digest()}"


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[2].glob("*/triton/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _decide(policy: Policy, table: Table, device: torch.device, shape: Shape, timer: Timer) -> Record:
    repeatable = torch.are_deterministic_algorithms_enabled()  # times differ from run to run, and so would choices
    setting, timed = setting_of(device), f"{shape}{' in TF32' * trials.uses_tf32(shape)}"
    untimed = f"{timed}, untimed"
    key = setting, untimed if repeatable else timed

    def usable(record: Record | None) -> Record | None:
        fits = record and record.choice.keys() == table.keys() and all(record.choice[p] in table[p] for p in table)
        return record if fits else None

    given = policy.resumed if policy.pinned_to is None else policy.pinned
    record = usable(given.get((setting, timed)) or given.get((setting, untimed)))
    if policy.pinned_to is not None:
        if record is None:
            raise BackendError(f"tuning is pinned to {policy.pinned_to}, which has no choice for {timed} on {setting}")
        return _reported(record)
    name = choices.name_of(key if record is None else record.key)
    if record is None and (posted := board.read(name)):
        return _reported(choices.loads(posted)[0])
    record = record or usable(choices.read_cached(key))
    if record is None and is_capturing():
        logger.warning("%s keeps its default kernels, unchecked: its first call is inside a CUDA graph capture", shape)
        record = Record(*key, defaults(table), [])
    elif record is None:
        is_timed = not repeatable and shape.channels >= FEWEST_TIMED_CHANNELS
        record = _searched(_Search(table, device, shape), key, timer if is_timed else None)
    return _reported(choices.loads(board.post(name, choices.dumps([record])))[0])


def _searched(search: "_Search", key: Key, timer: Timer | None) -> Record:
    """Only a whole search is cached, so the next process takes up one that was cut short."""
    try:
        record = _apart(search.device, lambda: search.run(key, timer))
    except torch.OutOfMemoryError:  # the caller's own tensors may be far smaller than a trial's
        logger.warning("%s keeps its default kernels, unchecked: there is too little memory to tune it", search.shape)
        return Record(*key, defaults(search.table), [])
    except Exception as error:
        error.add_note(f"This happened while tuning {search.shape}. {VARIABLE}=off skips tuning.")
        raise
    if search.is_whole:
        choices.write_cached(record)
    return record


def _reported(record: Record) -> Record:
    choices.outcomes.info("Kernels for %s", record.describe())
    for rejection in record.rejected:
        choices.outcomes.warning("On %s, %s does not use %s", *record.key, rejection)
    return record


class _Search:
    def __init__(self, table: Table, device: torch.device, shape: Shape) -> None:
        self.table, self.device, self.shape = table, device, shape
        self.deadline, self.seeds = time.monotonic() + SECONDS, itertools.count()
        self.is_whole = True

    def run(self, key: Key, timer: Timer | None) -> Record:
        if timer is not None:
            logger.warning("Tuning %s, once, for up to two minutes. %s=off skips this", self.shape, VARIABLE)
        best, rejected = self._first_sound()
        if timer is None and not rejected:
            return Record(*key, best, rejected)
        work = trials.workload(self.shape, self.device)
        least = self._under(best, timer, work) if timer else 0.0
        changes = [(part, new) for part, candidates in self.table.items() for new in candidates if new != best[part]]
        for done, (part, candidate) in enumerate(changes):
            if time.monotonic() > self.deadline:
                logger.warning("Tuning %s ran out of time with %d candidates left", self.shape, len(changes) - done)
                self.is_whole = False
                break
            choice = best | {part: candidate}
            fault = self._fault(choice, states=False)
            if not fault and timer and (seconds := self._under(choice, timer, work)) < least * _GAIN:
                fault = self._fault(choice, states=True)  # these kernels are compiled for a winner only
                best, least = (best, least) if fault else (choice, seconds)
            if fault:
                rejected.append(f"{choices.describe(part, candidate)}: {fault}")
        return Record(*key, best, rejected)

    def _first_sound(self) -> tuple[Choice, list[str]]:
        """The defaults. If they fail, nothing tells which part is at fault, so all change at once, and then any."""
        together = (nth(self.table, index) for index in range(max(map(len, self.table.values()))))
        mixed = (dict(zip(self.table, each, strict=True)) for each in itertools.product(*self.table.values()))
        faults: dict[str, str] = {}
        for choice in itertools.chain(together, mixed):
            if (name := "; ".join(itertools.starmap(choices.describe, choice.items()))) in faults:
                continue
            if not (fault := self._fault(choice, states=False) or self._fault(choice, states=True)):
                return choice, [f"its defaults: {first}" for first in list(faults.values())[:1]]
            faults[name] = fault
            if time.monotonic() > self.deadline:
                break
        listed = "".join(f"\n  {name}: {fault}" for name, fault in list(faults.items())[:4])
        raise BackendError(
            f"no Triton kernels for {self.shape} work on {setting_of(self.device)}, of {len(faults)} choices tried. "
            f"Use another version of Triton, or the torch backend.{listed}"
        )

    def _fault(self, choice: Choice, states: bool) -> str | None:
        return self._under(choice, trials.disagreement, self.shape, self.device, states, next(self.seeds))

    @staticmethod
    def _under(choice: Choice, function: Callable[..., Any], *arguments: Any) -> Any:
        _trial.choice = choice
        return function(*arguments)


def _apart(device: torch.device, search: Callable[[], Record]) -> Record:
    """In a new thread, which has none of the caller's modes: no autocast, inference mode, tracing or saving hooks."""

    def run() -> Record:
        with (
            platforms.made_current(device),
            torch.autograd.set_multithreading_enabled(False),  # autograd's own thread may be the caller
            _keeping_peak(device) if device.type == "cuda" else contextlib.nullcontext(),
        ):
            return search()

    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    with ThreadPoolExecutor(1, "tuning") as thread:
        return thread.submit(run).result()


@contextlib.contextmanager
def _keeping_peak(device: torch.device) -> Iterator[None]:
    """torch can only reset its peak, so one allocation then raises it to where it was."""
    peak = torch.cuda.max_memory_allocated(device)
    yield
    if torch.cuda.max_memory_allocated(device) > peak:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.empty(max(0, peak - torch.cuda.memory_allocated(device)), dtype=torch.uint8, device=device)
        torch.cuda.empty_cache()


def _gpu_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(12):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10_000_000)  # cycles, in which the host queues all the launches
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)

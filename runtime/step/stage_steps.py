"""A pipeline's generated tables, and the steps that they amount to for one rank."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

RUN, POST, WAIT, SEND, KEEP = "run", "post", "wait", "send", "keep"


class TaskCode(NamedTuple):
    """A task's function, the numbers of what it takes and gives, its channels and its collectives' axes."""

    function: Callable[..., list[Any]]
    reads: Sequence[int]
    writes: Sequence[int]
    receives: Sequence[int]
    sends: Sequence[int]
    axes: Sequence[str]


class MessageCode(NamedTuple):
    """A channel from the rank `source` to `ranks`. `function` gives the shapes and types of its tensors.

    If it `is_spare`, the sender has no other use for them.
    """

    function: Callable[..., list[Any]]
    reads: Sequence[int]
    sent: Sequence[int]
    received: Sequence[int]
    source: int
    ranks: Sequence[int]
    is_spare: bool


class RankStep(NamedTuple):
    """One step with the task or channel of this `number`. The others are keys of a rank's values.

    Nothing reads those that it `frees` afterwards.
    """

    kind: str
    number: int
    microbatch: int
    reads: list[int]
    writes: list[int]
    frees: list[int]


class StepTable(NamedTuple):
    tasks: Sequence[TaskCode]
    messages: Mapping[int, MessageCode]
    repeated: Collection[int]
    microbatches: int

    def keys(self, numbers: Iterable[int], microbatch: int = 0) -> list[int]:
        return [n * self.microbatches + (microbatch if n in self.repeated else 0) for n in numbers]

    def _steps(self, order: str, rank: int) -> Iterator[RankStep]:
        turns = Counter[str]()
        for word in order.split():
            number, turn = int(word.removeprefix("r")), turns[word]
            turns[word] += 1
            if word.startswith("r"):
                yield RankStep(POST, number, turn, self.keys(self.messages[number].reads), [], [])
                continue
            task = self.tasks[number]
            for channel in task.receives:
                message = self.messages[channel]
                kind, reads = (KEEP, message.sent) if message.source == rank else (WAIT, ())
                yield RankStep(
                    kind, channel, turn, self.keys(reads, turn), self.keys(message.received, turn), []
                )
            yield RankStep(RUN, number, turn, self.keys(task.reads, turn), self.keys(task.writes, turn), [])
            for channel in task.sends:
                message = self.messages[channel]
                yield RankStep(SEND, channel, turn, self.keys([*message.reads, *message.sent], turn), [], [])

    def phase(self, order: str, rank: int, needed: Iterable[int]) -> tuple[list[RankStep], list[int]]:
        """A rank's steps, after which the `needed` keys are left, and the keys that they need from before."""
        steps, live = [*self._steps(order, rank)], set(needed)
        for step in reversed(steps):
            step.frees.extend({*step.reads, *step.writes} - live)
            live.difference_update(step.writes)
            # A sum over micro-batches begins with the first.
            live.update(set(step.reads) - set(() if step.microbatch else step.writes))
        return steps, sorted(live)

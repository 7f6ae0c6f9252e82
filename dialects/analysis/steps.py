"""Plays the ranks' orders through, which proves that they end and tells how long they take.

It assumes the least of a network, as NCCL needs: messages have no tags, a rank's transfers finish in the
order in which they start, and a send finishes only together with its receive.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...errors import IRError
from .tasks import TaskBody, Tasks


class TaskRun(NamedTuple):
    task: TaskBody
    microbatch: int
    start: float
    end: float


class StageMessage(NamedTuple):
    """A message that a rank has begun to send to `peer`, or to receive from it, at the time `start`."""

    channel: int
    microbatch: int
    peer: int
    start: float
    end: float = 0.0


class Playback:
    """The `runs` of each rank, and the messages that it has `sent`. Raises `IRError` if they cannot end."""

    def __init__(
        self,
        tasks: Tasks,
        orders: Sequence[Sequence[str]],
        task_seconds: Callable[[int], float] = lambda number: 0.0,
        message_seconds: Callable[[int], float] = lambda channel: 0.0,
    ) -> None:
        if len(orders) != tasks.ranks:
            raise IRError(f"it needs an order for each of its {tasks.ranks} ranks")
        self._tasks, self._task_seconds, self._message_seconds = tasks, task_seconds, message_seconds
        self.runs: list[list[TaskRun]] = [[] for _ in orders]
        self.sent: list[list[StageMessage]] = [[] for _ in orders]
        # When the call and backward end.
        self.ends: list[float] = []
        self._counts = [Counter[str]() for _ in orders]
        self._queues = [deque[StageMessage]() for _ in orders]
        self._arrivals: dict[tuple[int, int, int], float] = {}
        for phase in range(2):
            now = self.ends[-1] if self.ends else 0.0
            self._clocks, self._links = [now] * len(orders), [now] * len(orders)
            self._play([deque(order[phase].split()) for order in orders], phase)
            self.ends.append(max(*self._clocks, *self._links))

    def _times(self, task: TaskBody) -> int:
        return self._tasks.microbatches if task.repeats else 1

    def _play(self, steps: list[deque[str]], phase: int) -> None:
        has_moved = True
        while has_moved:
            has_moved = False
            for rank, own in enumerate(steps):
                while self._finish_transfer(rank) or (own and self._take(rank, own, phase)):
                    has_moved = True
        for rank, (own, queue) in enumerate(zip(steps, self._queues)):
            if queue:
                raise IRError(
                    f"the schedule would hang: rank {rank} waits for rank {queue[0].peer} "
                    f"on channel {queue[0].channel}"
                )
            if own:
                raise IRError(f"the schedule would hang: task {own[0]} on rank {rank} never gets its message")
        for task in (task for task in self._tasks.bodies if task.phase == phase):
            for rank in task.ranks:
                if (count := self._counts[rank][str(task.number)]) != self._times(task):
                    raise IRError(f"rank {rank} runs {task} {count} times, and not {self._times(task)}")

    def _take(self, rank: int, steps: deque[str], phase: int) -> bool:
        """Take a rank's next step, unless it has to wait."""
        step, tasks = steps[0], self._tasks
        digits, microbatch = step.removeprefix("r"), self._counts[rank][step]
        number = int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 9 else -1
        if digits == step and str(number) == digits and 0 <= number < len(tasks.bodies):
            task = tasks.bodies[number]
            if rank not in task.ranks or task.phase != phase:
                raise IRError(f"{task} does not belong in this order of rank {rank}")
            if not self._run(rank, task, microbatch):
                return False
        elif digits != step and (channel := tasks.channels.get(number)) and rank in channel.targets:
            self._queues[rank].append(StageMessage(number, microbatch, channel.source, self._clocks[rank]))
        else:
            raise IRError(f"{step[:20]!r} is neither a task nor a channel to rank {rank}")
        self._counts[rank][steps.popleft()] += 1
        return True

    def _run(self, rank: int, task: TaskBody, microbatch: int) -> bool:
        tasks, start, needs = self._tasks, self._clocks[rank], [*task.needs.items()]
        for number in task.receives:
            if (channel := tasks.channels[number]).source == rank:
                needs.append((channel.sender.number, False))
            elif (arrival := self._arrivals.get((number, microbatch, rank))) is None:
                return False
            else:
                start = max(start, arrival)
        for number, needs_all in needs:
            maker = tasks.bodies[number]
            if self._counts[rank][str(number)] < (self._times(maker) if needs_all else microbatch + 1):
                raise IRError(f"rank {rank} runs {task} before {maker}, which it needs")
        end = self._clocks[rank] = start + self._task_seconds(task.number)
        self.runs[rank].append(TaskRun(task, microbatch, start, end))
        for number in task.sends:
            self._queues[rank] += (
                StageMessage(number, microbatch, to, end) for to in tasks.channels[number].targets
            )
        return True

    def _finish_transfer(self, rank: int) -> bool:
        """Finish a rank's oldest transfer, if that is its peer's oldest too."""
        if not (queue := self._queues[rank]):
            return False
        ours, others = queue[0], self._queues[queue[0].peer]
        if not others or others[0].peer != rank:
            return False
        if others[0][:2] != ours[:2]:
            raise IRError(
                f"the schedule would mix up messages: rank {rank} is at channel {ours.channel} "
                f"when rank {ours.peer} is at channel {others[0].channel}"
            )
        start = max(queue.popleft().start, others.popleft().start, self._links[rank], self._links[ours.peer])
        end = self._links[rank] = self._links[ours.peer] = start + self._message_seconds(ours.channel)
        source = self._tasks.channels[ours.channel].source
        target = ours.peer if source == rank else rank
        self._arrivals[ours.channel, ours.microbatch, target] = end
        self.sent[source].append(StageMessage(ours.channel, ours.microbatch, target, start, end))
        return True

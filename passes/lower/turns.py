"""The order in which two halves of the work take turns: each computes while the other communicates."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

FIRST, SECOND = 0, 1


@dataclass(eq=False)
class Emission:
    """An op to emit, for one `half` or for neither. A half's turn ends when it `communicates`."""

    number: int
    emit: Callable[[], None]
    half: int | None
    needs: Sequence["Emission"]
    flops: int
    communicates: bool
    is_done: bool = False


class Turns:
    """Collects tasks, and then emits them. Those of a half keep their order, as do those of neither."""

    def __init__(self) -> None:
        self._queues: dict[int | None, deque[Emission]] = {FIRST: deque(), SECOND: deque(), None: deque()}
        self._count = 0

    def add(
        self,
        emit: Callable[[], None],
        half: int | None,
        needs: Sequence[Emission],
        flops: int,
        communicates: bool,
    ) -> Emission:
        needs = [task for task in needs if not task.is_done]
        is_shared = half is None and all(task.half is None for task in needs)
        self._count += 1
        # What joins the halves belongs to the one that comes second.
        owner = None if is_shared else SECOND if half is None else half
        task = Emission(self._count, emit, owner, needs, flops, communicates and half is not None)
        self._queues[owner].append(task)
        return task

    def _run_through(self, last: Emission) -> None:
        queue, shared = self._queues[last.half], self._queues[None]
        while not last.is_done:
            task = queue[0]
            # Shared tasks, such as gathers of weights, come no sooner than they did.
            while shared and shared[0].number < task.number:
                self._run_through(shared[0])
            for need in task.needs:
                self._run_through(need)
            queue.popleft().emit()
            task.is_done = True

    def _turn(self, half: int) -> list[Emission]:
        tasks: list[Emission] = []
        for task in self._queues[half]:
            tasks.append(task)
            if task.communicates:
                break
        return tasks

    def _take_turn(self, half: int) -> None:
        tasks, done = self._turn(half), 0
        middle = sum(task.flops for task in tasks) / 3
        for task in tasks:
            self._run_through(task)
            if done < middle <= (done := done + task.flops):
                # A light turn, such as a norm between two collectives, gets work on both its sides.
                other = self._turn(SECOND - half)
                if other and other[-1].communicates and not any(light.flops for light in other):
                    self._run_through(other[-1])

    def run(self) -> None:
        """Emit all the tasks so far."""
        while self._queues[FIRST] or self._queues[SECOND]:
            self._take_turn(FIRST)
            self._take_turn(SECOND)
        if shared := self._queues[None]:
            self._run_through(shared[-1])

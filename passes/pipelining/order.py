"""Puts a function's tasks and messages in the order of its schedule, for each rank.

Each run of a task gets one time, the schedule's or else just after what it needs, and each message gets its
sender's. All ranks follow those times, so none can wait for another in a circle.
"""

from collections import defaultdict

from ...dialects.analysis.tasks import TaskBody, Tasks
from ...sharding.schedules import BACKWARD, FORWARD, Action, PipelineSchedule, finish_times

_MOMENT, _END = 1e-5, 1e9


def _needs(task: TaskBody, tasks: Tasks) -> list[tuple[int, bool]]:
    return [*task.needs.items(), *((tasks.channels[number].sender.number, False) for number in task.receives)]


def _run_times(tasks: Tasks, schedule: PipelineSchedule) -> list[list[float]]:
    """The times are those of equal stages, and so do not depend on the sizes of a rank's batch."""
    seconds = defaultdict(lambda: 1.0)
    stages = range(len(schedule.homes(tasks.ranks)))
    seconds.update({(BACKWARD, stage): 2.0 for stage in stages if not schedule.splits_backward})
    usual = finish_times(schedule.actions(tasks.ranks, tasks.microbatches), seconds, [0.0] * stages[-1])
    awaited = set[int]()
    for task in reversed(tasks.bodies):
        if task.repeats or task.number in awaited:
            awaited.update(
                number for number, _ in _needs(task, tasks) if tasks.bodies[number].phase == task.phase
            )
    times: list[list[float]] = []
    for task in tasks.bodies:
        needs, own = [x for x in _needs(task, tasks) if tasks.bodies[x[0]].phase == task.phase], []
        for microbatch in range(tasks.microbatches if task.repeats else 1):
            if not task.repeats:
                time = -1.0 if not task.number else 0.0 if task.number in awaited else _END + task.number
            elif task.stage is None:
                time = usual[Action(FORWARD, 0, microbatch)] - 0.5
            else:
                time = usual[Action(task.work, task.stage, microbatch)]
            before = [times[number][-1 if needs_all else microbatch] for number, needs_all in needs]
            own.append(max(time, max([*before, *own[-1:]], default=-2.0) + _MOMENT))
        times.append(own)
    return times


def _order(tasks: Tasks, times: list[list[float]], rank: int, phase: int) -> str:
    events: list[tuple[float, int, int, str]] = []
    for task in (task for task in tasks.bodies if task.phase == phase):
        own = [(-1, str(task.number))] if rank in task.ranks else []
        own += [
            (i, f"r{number}") for i, number in enumerate(task.sends) if rank in tasks.channels[number].targets
        ]
        events += [(time, task.number, index, step) for time in times[task.number] for index, step in own]
    steps: list[str] = []
    for *_, step in sorted(events):
        # A receive starts before the task that it is to overlap, unless that task's send has to come first.
        last = tasks.bodies[int(steps[-1])] if steps and steps[-1].isdigit() else None
        is_early = not step.isdigit() and last is not None and last.number and not last.sends
        steps.insert(len(steps) - bool(is_early), step)
    return " ".join(steps)


def orders_of(tasks: Tasks, schedule: PipelineSchedule) -> tuple[tuple[str, str], ...]:
    times = _run_times(tasks, schedule)
    return tuple(
        (_order(tasks, times, rank, 0), _order(tasks, times, rank, 1)) for rank in range(tasks.ranks)
    )

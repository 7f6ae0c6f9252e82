"""What `explain` returns."""

import os
from collections.abc import Mapping

from ...errors import ShardwrightError
from ...frontend.estimate import GuessedCapture
from ...passes import progress
from ...passes.analysis.memory import memory_of
from ...passes.analysis.timing import timeline_of
from ...sharding.hardware import Hardware
from ...sharding.json_file import write_text
from ...sharding.tensor_type import TensorType
from ..driver.compilation import Compilation, compiling
from ..driver.fallback import EagerModule
from ..plan_file import write_plan
from ..plans import with_schedule_of
from ..settings import Settings
from .kernels import kernels_of
from .mixtures import routings_of
from .page import page_of
from .summary import Findings, summary_of
from .traffic import collectives_of, dense_masks_of, fallbacks_of, unsplit_of


class Report:
    """A compiled step that has not run. It prints as a summary.

    `step_seconds` is the predicted time of forward and backward. `peak_bytes` is what the fullest rank
    needs for them with Adam's state beside, and `memory` says what that consists of.

    `eager` lists the modules that run eagerly. If there are any, the figures are those of one graph in which
    the values that Python reads are guessed.
    """

    def __init__(
        self,
        title: str,
        compilation: Compilation,
        settings: Settings,
        parameters: Mapping[str, TensorType],
        estimate: GuessedCapture,
        hardware: Hardware,
    ) -> None:
        progress.note("lowering")
        program, func = compilation.lower(), compilation.func
        progress.note("predicting")
        self._stages = compilation.stages
        self.source, self.kernels, self.stages = program.source, kernels_of(program), tuple(self._stages)
        propagated = self._stages["propagate"].unrolled()
        memory, timeline = memory_of(func), timeline_of(func, hardware)
        self.collectives, self.fallbacks = collectives_of(func, timeline), fallbacks_of(propagated)
        self.unsplit, self.dense_masks = unsplit_of(propagated), dense_masks_of(propagated)
        self.mesh, self.eager = settings.mesh, [*map(EagerModule.of, estimate.refusals)]
        arguments = zip(func.info.arguments, compilation.argument_types)
        self.layouts = {argument.name: tensor for argument, tensor in arguments if argument.role == "param"}
        self.peak_bytes, self.memory, self.step_seconds = memory.peak, memory.by_kind(), timeline.seconds
        self._findings = Findings(
            title,
            settings,
            hardware,
            func,
            parameters,
            self.collectives,
            self.fallbacks,
            self.unsplit,
            self.dense_masks,
            routings_of(propagated, func),
            memory,
            timeline,
            self.eager,
            estimate.stop,
        )

    def ir(self, stage: str = "final") -> str:
        """The IR after one of `stages`, as text that `shardwright-opt` reads."""
        if stage not in self._stages:
            raise ShardwrightError(
                f"there is no stage {stage!r}.\n  The stages are {', '.join(self.stages)}."
            )
        return self._stages[stage].text()

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, with every layout settled. Pass `path` as `plan` to use it."""
        findings = self._findings
        write_plan(
            path, self.mesh, with_schedule_of(findings.func.info, findings.settings.plan), findings.parameters
        )

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page: the summary, memory and work over time, the IR and the code."""
        with compiling(), progress.shown():
            progress.note("writing the page")
            snapshots = {stage: self._stages[stage] for stage in self.stages}
            texts = {snapshot: snapshot.text() for snapshot in dict.fromkeys(snapshots.values())}
            stages = {stage: texts[snapshot] for stage, snapshot in snapshots.items()}
            code = {"Python": self.source}
            if self.kernels:
                code["Triton"] = "\n\n".join(kernel.source for kernel in self.kernels)
            write_text(path, page_of(self._findings, stages, code))

    def __str__(self) -> str:
        return summary_of(self._findings)

    __repr__ = __str__

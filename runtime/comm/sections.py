"""Sections: stretches of communication that the ranks have agreed on, and that Ctrl-C does not cut short.

A rank that left one half-way would leave the others with messages that nobody takes.
"""

from types import FrameType


class Sections:
    """A context for a section. `interrupts` counts the times that Ctrl-C has raised in this process."""

    def __init__(self) -> None:
        self.depth, self.interrupts, self.is_interrupt_pending = 0, 0, False

    def on_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        """Handle Ctrl-C. Inside a section the first is put off, and a second raises."""
        if self.depth and not self.is_interrupt_pending:
            self.is_interrupt_pending = True
        else:
            self.interrupt()

    def interrupt(self) -> None:
        self.interrupts, self.is_interrupt_pending = self.interrupts + 1, False
        raise KeyboardInterrupt

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if self.is_interrupt_pending and not self.depth:
            self.interrupt()


SECTIONS = Sections()

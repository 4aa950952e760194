"""Turns the signals that stop a command into exceptions, so that it cleans up on its way out."""

import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar

Item = TypeVar("Item")


class Interruption:
    """Within its block, SIGTERM raises SystemExit, as SIGINT does KeyboardInterrupt.

    Python drops either if it arrives while a finaliser runs. `watch` then raises it again.
    """

    def __enter__(self) -> Self:
        self._dropped: BaseException | None = None
        self._report, sys.unraisablehook = sys.unraisablehook, self._keep
        self._handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._handler)
        sys.unraisablehook = self._report

    def _keep(self, unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, SystemExit | KeyboardInterrupt):
            self._dropped = unraisable.exc_value
        else:
            self._report(unraisable)

    def watch(self, items: Iterable[Item]) -> Iterator[Item]:
        """The same items, as long as no signal has been dropped."""
        for item in items:
            if self._dropped:
                break
            yield item
        if self._dropped:
            raise self._dropped

"""Merges the small calls that threads make while a device is busy into one batch.

There is no timer and no thread of its own. The caller that opens a batch waits for the next device,
and those who come meanwhile join it. It then runs the batch for all. If it fails or is interrupted,
the others run their own texts alone, so an error reaches only the caller that caused it. Every lock
is held by a `with` block, which no interruption can leave locked.
"""

import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np


class _Batch:
    """Texts of several callers. Its opener holds `pending` until it has ended, well or not."""

    __slots__ = "pending", "rows", "size", "texts"

    def __init__(self) -> None:
        self.pending = threading.Lock()
        self.texts: list[Any] = []
        self.size = 0.0
        self.rows: np.ndarray | None = None


class Merger:
    """Lets each of `devices` run one merged batch at a time.

    Attributes:
      turns: Yields the index of the device whose turn it is.
    """

    def __init__(self, devices: int):
        self.turns = itertools.cycle(range(devices))
        self._busy = [threading.Lock() for _ in range(devices)]
        self._mutex = threading.Lock()
        self._open: dict[Hashable, _Batch] = {}

    def __call__(
        self, key: Hashable, texts: list[Any], size: float, run: Callable[[list[Any], int], Any]
    ) -> np.ndarray:
        """The rows of `run(texts, device)`, which has one for each text.

        Args:
          key: Calls are merged only if this is equal.
          texts: Those of this call.
          size: The share of a batch that they take.
          run: What to do with the texts of one or more calls, on the device of this index.
        """
        # Signals are handled in the main thread, where an error may thus be the caller's own though
        # no text caused it. That thread joins batches but opens none, and so never has to retry.
        may_open = threading.current_thread() is not threading.main_thread()
        own = _Batch()
        with own.pending:
            with self._mutex:
                batch = self._open.get(key)
                if batch is None or batch.size + size > 1:
                    batch = own
                    if may_open:
                        self._open[key] = own
                first = len(batch.texts)
                batch.texts += texts
                batch.size += size
            if batch is own and may_open:
                self._lead(key, own, run, len(texts))
        with batch.pending:
            rows = batch.rows
        if rows is None:
            self._close(key, batch)
            return run(texts, next(self.turns))
        # With a copy, no caller keeps another's rows alive or can reach them.
        return rows if len(rows) == len(texts) else rows[first : first + len(texts)].copy()

    def _lead(
        self, key: Hashable, batch: _Batch, run: Callable[[list[Any], int], Any], own_texts: int
    ) -> None:
        with self._busy[device := next(self.turns)]:
            self._close(key, batch)
            try:
                batch.rows = run(batch.texts, device)
            except Exception:
                if len(batch.texts) == own_texts:
                    raise

    def _close(self, key: Hashable, batch: _Batch) -> None:
        with self._mutex:
            if self._open.get(key) is batch:
                del self._open[key]

"""Keeps a few items of a stream under way, so that its stages overlap in bounded memory."""

import collections
import itertools
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_ahead(items: Iterator[Item], lead: int) -> Iterator[Item]:
    """The same items, each handed on only once `lead` more have been started."""
    waiting = collections.deque(itertools.islice(items, lead))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    yield from waiting


def map_ahead(
    function: Callable[[Item], Result], items: Iterator[Item], lead: int
) -> Iterator[Result]:
    """`map` on `lead` threads. The caller's own reads `items`, and maps a single one itself."""
    first = list(itertools.islice(items, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    with futures.ThreadPoolExecutor(lead) as pool:
        started = (pool.submit(function, item) for item in itertools.chain(first, items))
        yield from (future.result() for future in run_ahead(started, lead))

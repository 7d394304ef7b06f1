"""Progress bars and prefetching for long sequences."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

from .log import is_rank_zero


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    """tqdm's default lock is a multiprocessing lock, and creating it fixes the process's start method."""

    monitor_interval = 0


_ProgressBar.set_lock(threading.RLock())


def track_progress[T](items: Iterable[T] | None, label: str, **options: Any) -> Any:
    """Return a tqdm progress bar that appears after two seconds, on a terminal and on rank 0 only."""
    return _ProgressBar(
        items, desc=label, delay=2, leave=False, disable=None if is_rank_zero() else True, dynamic_ncols=True, **options
    )


def prefetch_map[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    worker_count: int | None = None,
    initializer: Callable[[], None] | None = None,
) -> Iterator[R]:
    """Yield `function(item)` in order, with a bounded number of results prefetched by a thread pool."""
    worker_count = worker_count or max(1, min(8, (os.cpu_count() or 1) // 2))
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(worker_count, initializer=initializer) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

"""Running independent blocks of tensor work in threads.

Sorting, gathering and filtering use one core each, so whole blocks in parallel scale better than torch's parallel
operators do.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import torch

from .progress import prefetch_map

_thread_count_lock = threading.Lock()


def map_concurrently[T, R](function: Callable[[T], R], items: Iterable[T], max_workers: int) -> Iterator[R]:
    """Yield `function(item)` in order, from up to `max_workers` threads that divide torch's threads among them.

    `function` runs in the caller's gradient and inference modes. With one worker or one item, no thread is started.
    """
    thread_count, iterator = torch.get_num_threads(), iter(items)
    first_items = list(islice(iterator, min(max_workers, thread_count)))
    items = chain(first_items, iterator)
    # The shares are equal, so the count is the greatest of those that leave the fewest threads unused.
    worker_count = min(range(len(first_items), 1, -1), key=lambda count: thread_count % count, default=1)
    if worker_count < 2:
        yield from map(function, items)
        return
    is_inference, is_grad_enabled = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def call_function(item: T) -> R:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(is_grad_enabled):
            return function(item)

    initializer = partial(_limit_own_threads, thread_count // worker_count, thread_count)
    yield from prefetch_map(call_function, items, worker_count, initializer)


def _limit_own_threads(thread_count: int, default_count: int) -> None:
    """Give torch `thread_count` threads in this thread alone.

    `set_num_threads` also sets the default for threads that start later, so another thread restores `default_count`.
    """
    with _thread_count_lock:
        torch.get_num_threads()  # a thread's first use of torch applies the default, so that must come first
        torch.set_num_threads(thread_count)
        restorer = threading.Thread(target=torch.set_num_threads, args=(default_count,))
        restorer.start()
        restorer.join()

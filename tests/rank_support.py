"""Ranks of a process group, forked from a server that has imported the libraries. torchrun imports them per rank."""

import contextlib
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch.distributed as dist


def _run_rank(environment, function, arguments):
    os.environ.update(environment)
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        return function(*arguments), stdout.getvalue()


def run_on_ranks(function, *arguments, rank_count=2, timeout=300):
    """Call a module-level function in each rank, with torchrun's environment. Return each (result, stdout)."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(rank_count),
        "LOCAL_WORLD_SIZE": str(rank_count),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tlreid_ext.launcher.runner"])
    with ProcessPoolExecutor(rank_count, context) as executor:
        futures = [
            executor.submit(_run_rank, environment | {"RANK": rank, "LOCAL_RANK": rank}, function, arguments)
            for rank in map(str, range(rank_count))
        ]
        try:
            for future in as_completed(futures, timeout):
                future.result()
        except BaseException:
            executor.kill_workers()  # the other ranks may be blocked in a collective
            raise
    return [future.result() for future in futures]

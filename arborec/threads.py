"""Batching, and a thread pool for NumPy work."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
lazy from concurrent.futures import ThreadPoolExecutor

lazy from threadpoolctl import ThreadpoolController

# Queries per sparse product. A constant width lets the compiled product vectorize, and this one
# keeps its dense operand in cache.
BLOCK_WIDTH = 64
_MAX_BLOCKS_PER_JOB = 32
_MAX_THREADS = 16
_JOBS_PER_THREAD = 16
_SCORES_PER_JOB = 1 << 23


def split_into_batches[Sliceable: Any](sequence: Sliceable, size: int) -> list[Sliceable]:
    """Split `sequence` into consecutive slices of length `size`. The last may be shorter."""
    return [sequence[start : start + size] for start in range(0, len(sequence), size)]


def get_query_batch_size(item_count: int) -> int:
    """Return the number of queries that one thread scores at once: a multiple of `BLOCK_WIDTH`."""
    block_count = _SCORES_PER_JOB // (BLOCK_WIDTH * item_count)
    return BLOCK_WIDTH * min(max(block_count, 1), _MAX_BLOCKS_PER_JOB)


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job]
) -> Iterator[Result]:
    """Apply `function` to `jobs` in order, with a bounded number of buffered results.

    NumPy parallelizes only matrix products, so BLAS gets one thread and the jobs get its cores.
    """
    if len(jobs) == 1:
        yield function(jobs[0])
        return
    blas = ThreadpoolController().select(user_api="blas")
    thread_count = min(max((pool["num_threads"] for pool in blas.info()), default=1), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        for job_batch in split_into_batches(jobs, thread_count * _JOBS_PER_THREAD):
            with blas.limit(limits=1):  # The limit must not apply while the consumer runs.
                results = list(executor.map(function, job_batch))
            yield from results

"""Periodic progress messages for a long request."""

import logging
import threading
from time import monotonic

logger = logging.getLogger("arborec")

_LOG_INTERVAL_SECONDS = 10


class ProgressLogger:
    """Worker threads report their completed queries, because the consumer gets them in bursts."""

    def __init__(self, total_count: int) -> None:
        self.total_count, self._completed_count, self._lock = total_count, 0, threading.Lock()
        self._start_time = self._last_log_time = monotonic()

    def add_completed(self, query_count: int) -> None:
        with self._lock:
            self._completed_count += query_count
            completed, total, now = self._completed_count, self.total_count, monotonic()
            if completed < total and now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
                self._last_log_time = now
                remaining_seconds = (now - self._start_time) * (total / completed - 1)
                minutes, seconds = divmod(round(remaining_seconds), 60)
                logger.info(f"{completed:,} of {total:,} lists, {minutes}:{seconds:02} left")

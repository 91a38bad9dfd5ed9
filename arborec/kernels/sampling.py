"""The loops of sampling. They give what NumPy would from the same generator, in less time.

They release the GIL, so several threads can each draw an epoch.
"""

from typing import Any

import numpy as np

from arborec.kernels.compiled import compile_serial

_WORD_CHUNK_SIZE = 1 << 16


@compile_serial
def find_unseen(starts: Any, items: Any, users: Any, nth: Any) -> Any:
    """For each user, the nth item that their sorted CSR row lacks. No row may be empty.

    That is nth plus the seen items before it. A run of one user's queries is bisected in step.
    """
    seen_before, end = np.zeros(len(users), np.uint32), np.uintp(0)
    while (first := end) < len(users):
        while end < len(users) and users[end] == users[first]:
            end += np.uintp(1)
        row, left = starts[users[first]], starts[users[first] + 1] - starts[users[first]]
        while left:
            stride = max(left >> 1, 1)
            for n in range(first, end):
                probe = seen_before[n] + stride - 1
                seen_before[n] += stride * (items[np.uintp(row + probe)] - probe <= nth[n])
            left -= stride
    return nth + seen_before


def draw_below(bounds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`rng.integers(bounds)`, for bounds that fit in 32 bits."""
    drawn, completed = np.zeros(len(bounds), np.int32), 0
    while count := int(np.count_nonzero(bounds[completed:] > 1)):  # a bound of 1 takes no word
        completed = _scale_words(_draw_words(count, rng), bounds, drawn, completed)
    return drawn


def shuffle_triples(rows: np.ndarray, rng: np.random.Generator) -> None:
    """Put n x 3 rows in the order of `rng.permutation`, in place and from the same draws."""
    last = len(rows) - 1
    while last > 0:  # each row takes at least one word, so none is drawn in vain
        words = _draw_words(min(last, _WORD_CHUNK_SIZE), rng)
        last = _apply_swaps(rows, last, words, (1 << last.bit_length()) - 1)


def _draw_words(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(1 << 32, size=count, dtype=np.uint32)


@compile_serial
def _scale_words(words: Any, bounds: Any, drawn: Any, completed: int) -> int:
    """Apply Lemire's method from index `completed` until `words` ends; return the next index."""
    for word in words:
        while bounds[completed] == 1:
            completed += 1
        scaled = np.int64(word) * bounds[completed]
        drawn[completed], rest = scaled >> 32, scaled & 0xFFFFFFFF
        if (
            rest >= bounds[completed] or rest >= (1 << 32) % bounds[completed]
        ):  # else it would be biased
            completed += 1
    return completed


@compile_serial
def _apply_swaps(rows: Any, last: int, words: Any, mask: int) -> int:
    """Fisher and Yates's swaps from row `last` down, while the words last. Gives the next row."""
    first, partners = last, np.empty(len(words), np.uintp)
    for word in words:
        partners[first - last] = drawn = word & mask
        last -= drawn <= last  # a draw beyond the row is rejected, and the next overwrites it
        if last <= mask >> 1:
            mask >>= 1
    for n in range(first - last):
        row, partner = np.uintp(first - n), partners[n]
        for c in range(3):
            rows[row, c], rows[partner, c] = rows[partner, c], rows[row, c]
    return last

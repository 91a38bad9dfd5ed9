"""A synthetic purchase log with repeats, drift and cold-start users."""

import numpy as np
import pandas as pd


def generate_orders(days=100):
    """Return the rows of 90 users, each with one of four item groups. The last 30 join late."""
    rng, rows = np.random.default_rng(0), []
    for user in range(90):
        first_day, start = 0 if user < 60 else rng.integers(days - 25, days - 3), rng.integers(30)
        for day in rng.integers(first_day, days, 12):
            offsets = start + day // 4 + rng.integers(8, size=3)
            rows += [(f"u{user}", f"i{offset % 30 * 4 + user % 4}", day) for offset in offsets]
    return pd.DataFrame(rows, columns=["user", "item", "time"])

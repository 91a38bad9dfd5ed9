"""Significance tests for two methods' scores on the same users."""

import warnings

import numpy as np
from scipy.stats import ttest_rel


def compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value of a paired t-test; 1 for equal scores or a single pair."""
    if len(first) < 2 or np.array_equal(first, second):
        return 1.0
    with warnings.catch_warnings(
        action="ignore"
    ):  # A constant difference has zero variance: p = 0.
        return float(ttest_rel(first, second).pvalue)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted by Holm's method, which bounds the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)

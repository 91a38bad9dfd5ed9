"""Exact top-k lists from blocks of scores, and the metrics of those lists."""

"""Benchmarks. Compare only timings from the same run. See docs/performance.md."""

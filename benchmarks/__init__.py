"""The benchmark suite: `pytest benchmarks`. See docs/benchmarks.md."""

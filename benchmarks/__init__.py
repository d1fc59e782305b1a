"""Speed, as ratios to peers. Each module prints its tables: `python -m benchmarks.NAME --help`."""

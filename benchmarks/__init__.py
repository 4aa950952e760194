"""Times our ops and models beside their peers. See `python -m benchmarks --help`."""

"""The benchmark: `python -m tests.bench`. To add a scenario, see `scenario.py`."""

"""The files that follow from the options. `python -m tests.generated` writes them."""

# The checks of `make lint`, with the versions that constraints.txt pins.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make --no-print-directory lint
        language: system
        files: \.(py|toml)$
        pass_filenames: false

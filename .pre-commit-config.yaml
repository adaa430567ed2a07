# `pre-commit install` sets up both hooks. They use the tools that setup/locks pins, as CI does.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy, import-linter and shellcheck
        entry: bash launch.sh lint
        language: system
        pass_filenames: false
        stages: [pre-commit]
      - id: quick-tests
        name: the quick tests
        entry: bash launch.sh test --quick
        language: system
        pass_filenames: false
        stages: [pre-push]

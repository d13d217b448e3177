repos:
  - repo: local
    hooks:
      - id: lint
        name: the linters, the type checks and the import rules
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, jupyter, toml, ini, javascript, ts, css]

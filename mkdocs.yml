site_name: keras-clipada
theme:
  name: mkdocs
  highlightjs: false
  navigation_depth: 3
nav:
  - index.md
  - Using it:
      - choosing.md
      - dirty-data.md
      - recipes.md
      - wrapping.md
      - fine-tuning.md
      - migrating.md
      - levels.md
      - diagnostics.md
      - bad-rows.md
      - guarantees.md
      - accelerators.md
  - Measurements:
      - benchmarks/dirty-rows.md
      - benchmarks/small-state.md
      - speed.md
      - paper.md
  - Reference:
      - algorithms.md
      - api.md
      - command-line.md
      - contributing.md
exclude_docs: "*.py\n__pycache__/"
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warnings: false}
            extensions: [docs/real_defaults.py]
            filters: ["!^_", "!_config$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

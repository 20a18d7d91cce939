site_name: keras-clipada
theme:
  name: mkdocs
  highlightjs: false
  navigation_depth: 3
nav:
  - Home: index.md
  - Guides:
      - guides/spikes.md
      - guides/high-rate.md
      - guides/nan.md
      - guides/dirty-data.md
      - guides/memory.md
      - guides/transformer.md
      - guides/devices.md
  - Reference:
      - choosing.md
      - levels.md
      - rate-cap.md
      - options.md
      - wrapping.md
      - robust-normalization.md
      - clip-rows.md
      - diagnostics.md
      - own-loop.md
      - migrating.md
      - guarantees.md
      - accelerators.md
      - algorithms.md
      - api.md
      - command-line.md
  - Benchmarks:
      - benchmarks/gaps.md
      - benchmarks/dirty-rows.md
      - benchmarks/outliers.md
      - benchmarks/albert.md
      - benchmarks/networks.md
      - benchmarks/rates.md
      - benchmarks/shocks.md
      - benchmarks/synthetic.md
      - benchmarks/options.md
      - benchmarks/small-state.md
      - benchmarks/defaults.md
      - benchmarks/step.md
      - benchmarks/callbacks.md
      - benchmarks/many-models.md
  - The paper: paper.md
  - Contributing: contributing.md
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

site_name: lightning-dfdl
site_description: Domain rules, logic reasoning and certified robustness for PyTorch Lightning
site_dir: runs/site
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [.ci/doctests_as_code.py]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - path-table.md
  - path-module.md
  - path-certificates.md
  - Rules:
      - rule-files.md
      - levels.md
      - hints.md
      - auditing.md
      - training.md
      - positions.md
      - searching.md
      - shipping.md
      - table-model.md
  - Robustness:
      - certifying.md
      - certificate-checks.md
      - robust-training.md
      - card.md
  - Reference:
      - recipes.md
      - benchmarks.md
      - benchmarks-serving.md
      - benchmarks-tables.md
      - benchmarks-certifying.md
      - compatibility.md
      - api.md
      - architecture.md

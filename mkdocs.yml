site_name: sm_ppl
theme: readthedocs
nav:
  - index.md
  - Getting started: [pyro.md, numpyro.md, recipes.md, alternatives.md]
  - Guides: [models.md, choosing.md, supports.md, checks.md, likelihood.md, analyses.md, fields.md, networks.md, graphs.md, scale.md, saving.md]
  - Reference: [api.md, mathematics.md, benchmarks.md, architecture.md]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            heading_level: 3
            filters: ["!^_"]

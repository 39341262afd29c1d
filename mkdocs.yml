site_name: smoothrate and grokadd
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}

nav:
  - index.md
  - smoothrate:
      - smoothrate/tutorial.md
      - smoothrate/targets.md
      - smoothrate/estimators.md
      - smoothrate/own-code.md
      - smoothrate/suite.md
      - smoothrate/results.md
  - grokadd:
      - grokadd/tutorial.md
      - grokadd/training.md
      - grokadd/tasks.md
      - grokadd/own-code.md
      - grokadd/ideas.md
      - grokadd/studies.md
      - grokadd/grokking.md
      - grokadd/helix.md
      - grokadd/explain.md
      - grokadd/results.md
      - grokadd/findings.md
  - Both packages:
      - input-files.md
      - long-runs.md
      - gpu.md
      - benchmarks.md
      - stored-files.md
  - Reference:
      - api.md
      - glossary.md
      - papers.md
      - architecture.md

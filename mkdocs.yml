site_name: fastnn
site_dir: build/site
strict: true
theme:
  name: readthedocs
hooks:
  - tools/mkdocs_hooks.py # the home page, the API reference and the navigation
validation:
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # some docstrings and functions are generated at import
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false # the PyTorch optimizers forward *args and **kwargs
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            show_bases: false
            show_root_heading: true
            show_source: false

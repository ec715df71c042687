"""The site: `make docs` builds it from these pages, the README and the docstrings."""

project = html_title = "branchax"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "code"  # Docstrings mark code as Markdown does.
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True

"""Sphinx's settings for `make docs`. The notebooks are shown with the outputs that they were saved with."""

project = html_title = "knreader"
extensions = ["myst_nb"]
nb_execution_mode = "off"
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False
exclude_patterns = ["**/.ipynb_checkpoints"]
suppress_warnings = ["toc.not_included", "myst.header", "mystnb.unknown_mime_type"]

"""An answer's Markdown and maths, as trees of elements for the page."""

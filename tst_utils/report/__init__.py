"""Reports: `tables`, `figures` and `verdict` give the parts, `pages` arranges them, and `html` writes the page."""

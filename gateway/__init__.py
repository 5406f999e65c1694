"""The front doors: validates, tokenizes, routes, and turns tokens into text."""

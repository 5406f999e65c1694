"""Turns the images of a request into tiles of pixels, which workers' vision towers take.

- `files`: gets a file's bytes from a data: URL, or from a host that is allowed.
- `decoding`: makes upright RGB of a file.
- `processors`: resizes and cuts an image as its model was trained to see it.
- `loader`: runs those within a request's limits, and only for an image that is new.
"""

"""What programs written against the release rely on.

Each module describes one part of that surface as plain data, using only public interfaces.
`recorded/` holds the descriptions of the release, which `python -m tests.release.surface.record`
writes. The tests describe the current code, and `compare.py` lists what it has lost or changed.
"""

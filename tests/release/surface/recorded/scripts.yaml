# Release f408af9, as `python -m tests.release.surface.record` found it. Do not edit.
splitserve: 'splitserve.cli.main:main'

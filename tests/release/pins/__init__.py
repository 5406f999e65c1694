"""The fingerprints and pages that the release stores, and the means to store them again.

`recorded.json` holds what the release stored for each case in `cases.py`. Users' stores hold
such pages, so a test that disagrees with it has found a fault in the code. Never record a case
again to make a test pass.
"""

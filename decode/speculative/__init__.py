"""Speculative decoding: proposes a sequence's next tokens, so that one step can yield several.

A step samples at every position of a draft, and the scheduler accepts a draft token only if it is
the token that was sampled there (`Scheduler._verify_draft`). So drafts never change an answer.

- speculator.py: chooses each step's drafts. It is what the scheduler calls.
- lookups.py: drafts that need no model, from a grammar or from n-grams of the context.
- draft_model.py: drafts from a small model, or from an EAGLE or Medusa head.
- cost_model.py: acceptance rates, the time that a step takes, and the best length for each draft.
- setup.py: builds all this from a worker's settings.
"""

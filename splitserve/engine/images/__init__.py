"""A worker's part in images.

- `queue`: asks for the pixels that prompts need, and runs the vision tower between steps.
- `batch_rows`: adds the tower's outputs to a step's batch.
"""

"""Simulates a fleet with the real router, placer, balancer and scheduler, and no model.

`setup` describes the workers, and `traffic` makes their requests. `fleet` is the simulated gateway,
`worker` and `fills` are the workers, and `clock` is their time. `search` finds the smallest fleet
that meets a goal, and `plot` draws what it tried.
"""

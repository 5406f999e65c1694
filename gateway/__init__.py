"""The gateway: it serves the public APIs, and has workers generate the tokens.

A request passes through these, in this order:

1. `api/` reads it in the caller's dialect, and `schema/` validates it.
2. `pipeline` runs all the steps below, within the limits of `capacity` and `deadline`.
   It keeps the choices in `prompt_group`s, and what is still to be sent in a `reply_queue`.
3. `preprocess/` renders the prompt with `chat/`, tokenizes it and fills in the defaults.
   Before that, `images/` cuts any images into tiles.
4. `failover` makes attempts until the request is done, with a new one whenever a worker is lost.
5. `attempt` chooses its workers. The cost that decides is in `cluster/router.py`, and
   `cluster/placement.py` says where the prompt is computed.
6. `cluster/` sends the request to the decode worker, and receives its tokens.
7. `postprocess/` turns tokens into text. Stop strings are matched in `postprocess/detokenizer.py`.
8. `api/` writes the reply, and `metrics` records it. `history` keeps the last minutes of those.

`embedding/` takes the place of steps 3 to 7 for embeddings and reranking. It shares `retries`, the
rules for trying again, with `failover`.

All along, the request draws memory and CPU time from `budget/`. Its key makes it one of the
`tenants`', under which `tenant_metrics` counts it.

`main` starts the process and drains it.
"""

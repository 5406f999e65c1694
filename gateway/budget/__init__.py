"""The gateway's one budget of memory and CPU time, from which every request draws.

Each HTTP request and gRPC call has an account, from its first byte to the last of its reply. Code
that works for a request finds the account through the functions here, and follows three rules:

- Count before building. `charge` the bytes that something will take, and only then make it.
- Do long work in `run_in_thread`, and call `checkpoint` every few milliseconds of it.
- Put a `TimeSlice` around any loop on the event loop whose length the caller decides.

Outside a request, as at start-up, `charge`, `holding` and `checkpoint` do nothing.

- `account`: the budget, and what one request has used of it.
- `jobs`: `run_in_thread` and `checkpoint`.
- `memory`: the bytes that all requests hold, and the rule for sharing them.
- `process_memory`: returns freed memory to the system.
- `lanes`: the queues in which work waits for a thread.
- `time_slice`: bounds how long one request keeps the event loop.
"""

from splitserve.gateway.budget.account import Account, Budget, charge, current_account, holding
from splitserve.gateway.budget.jobs import checkpoint, run_in_thread
from splitserve.gateway.budget.time_slice import TimeSlice

__all__ = [
    "Account",
    "Budget",
    "TimeSlice",
    "charge",
    "checkpoint",
    "current_account",
    "holding",
    "run_in_thread",
]

"""The `splitserve` command.

`main` first lets `interrupts` handle Ctrl-C. `commands` then parses the `flags`, starts the log
with `logging_setup`, and runs one command:

- `serve` runs a whole server. `placement` shares the machine among its workers, `supervisor` keeps
  its `children` alive with the help of a `spare`, and `banner` describes the result.
- `roles` runs one gateway or worker, which `preflight` checks first. `ranks` starts the other
  processes of a parallel worker.
- `chat` (with `chat_input`), `top`, `bench` and `batch` (with `batch_files`) are clients of a
  server. `plan` sizes a fleet. It and `top` read a gateway through `server_info`.

`settings` turns flags into a role's config, and back again for a child process.
"""

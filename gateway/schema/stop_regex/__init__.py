"""Checks and compiles stop regexes. `postprocess/stop_regex.py` matches them for a choice.

A pattern has the syntax of the `regex` module, and is run by one of two engines, which give the
same matches. Most patterns become an automaton, which reads each character once. The rest, such as
those with lookaround, backreferences or lazy repeats, are left to the module, in a helper process.

- `compiler`: checks a pattern, chooses its engine, and compiles it once for a whole request.
- `syntax`: parses a pattern, counts its size, and builds its automaton.
- `automaton`: the linear engine.
- `sandbox`: limits the time and memory of the module's engine, which `backtracking` calls.
- `scan`: finds a stop with either engine.

RE2 cannot be the linear engine, because it has no partial matches, and its `\\w`, `\\d`, `\\b` and
`$` differ from Python's. llguidance cannot say where a match starts, or which one Python prefers.
"""

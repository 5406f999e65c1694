"""Turns a worker's tokens into the text and tool calls of a reply.

- `choice`: takes one choice's tokens through the steps below and `chat.output_parser`, and decides
  its finish reason.
- `detokenizer`: decodes bytes to text, and matches stop strings (`Detokenizer.feed`).
- `stop_regex`: matches stop regexes for the detokenizer, with the engines of `schema.stop_regex`.

Workers know only token ids, so they end a sequence at a stop token but never at a stop string.
"""

"""All that differs between the chat formats of model families.

A model's `ChatFormat` has a `tool_format` and a `reasoning_format`. `formats` has those of each
family, and builds them from the pieces in `syntax`. Both directions follow it.

On the way in:
- `sources`: reads the model's chat template, and names its format.
- `template`: renders a conversation with that template.
- `jinja`: compiles and runs the template, within the request's budget.
- `control_tokens`: marks the control tokens that the template writes, to tell them from a client's.
- `tool_use`: finds out what the template can express of tools, calls and results.
- `message_rewrites`: adapts the messages to that.
- `content_parts`: gives a vision model's template each image as a part of its message.
- `grammar`: builds the grammar that constrains a reply's reasoning, text and tool calls.

On the way out:
- `output_parser`: splits a streamed reply into reasoning, text and tool calls.
"""

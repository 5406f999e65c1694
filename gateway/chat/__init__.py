"""All that differs between the chat formats of model families.

On the way in:
- `template`: renders a conversation with the model's chat template.
- `jinja`: compiles and runs that template, within the request's budget.
- `control_tokens`: marks the control tokens that the template writes, to tell them from a client's.
- `message_rewrites`: adapts the messages to what that template can express.
- `grammar`: builds the grammar that constrains a reply's reasoning, text and tool calls.

On the way out:
- `output_parser`: splits a streamed reply into reasoning, text and tool calls.
- `scanner`: lets that parser read text that is still arriving.

`tool_formats` says how each family writes a tool call, and both directions follow it.
"""

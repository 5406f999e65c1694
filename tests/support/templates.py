"""Small chat templates with the habits of each family's real ones."""

HERMES = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Put each call between <tool_call> tags.<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is true %}<think>
{% elif enable_thinking is false %}<think></think>
{% endif %}{% endif %}"""

# This refuses a message with more than one call.
LLAMA3 = """
{%- if tools %}[Environment: ipython] {{ tools | tojson }} {% endif %}
{%- for m in messages %}[{{ m.role }}]
{%- if 'tool_calls' in m %}
{%- if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{%- set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}
{%- endfor %}[assistant]"""

# The system message is written only before a final user message.
MISTRAL = """
{%- set lead = messages[0].content if messages[0].role == 'system' else none %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages[0 if lead is none else 1:] %}
{%- if m.role == 'user' %}[INST]{% if loop.last and lead %}{{ lead }} {% endif %}{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}
{%- if m.tool_call_id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}
{{- '[TOOL_RESULTS]' + m.tool_call_id + ' ' + m.content }}
{%- elif m.tool_calls is defined %}[TOOL_CALLS]{{ m.tool_calls | tojson }}
{%- elif m.role == 'assistant' %}{{ m.content }}
{%- else %}{{ raise_exception('a system message must come first') }}{% endif %}
{%- endfor %}"""
MISTRAL_ARGS = MISTRAL + "{# [ARGS] #}"

# This refuses any role but the user's and the assistant's, taken in turn.
ALTERNATING = """
{%- for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
{{- m.role + ': ' + m.content + ' ' }}
{%- endfor %}"""

# This silently drops system messages, tools and their results.
SILENT = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }} {% endfor %}"

# This builds its tokens from the roles, and another tag from a key that the client chose.
BUILDING = """
{%- for key in extra %}{{ '<|' ~ key ~ '|>' }}{% endfor %}
{%- for m in messages %}{{ '<|' + m.role + '|>' + m.content | trim }}{{ eos_token }}{% endfor %}"""

# This drops the reasoning in earlier replies, joins what is left, and writes some text in capitals.
PARSING = """
{%- for m in messages %}<|im_start|>{{ m.name | default('') | upper }}
{%- if m.content.startswith('<tool_response>') %}result {% endif %}
{%- if '<think>' in m.content and '</think>' in m.content %}
{{- m.content.split('<think>')[0] + m.content.split('</think>')[-1] }}
{%- else %}{{ m.content }}{% endif %}<|im_end|>
{%- endfor %}"""

# Two tools: one with parameters, and one without.
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Today's weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Rome"]}, "celsius": {"type": "boolean"}},
            "required": ["city", "celsius"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}

# Release f408af9, as `python -m tests.release.surface.record` found it. Do not edit.
POST /generate:
  body: {types: [object]}
  body.text: {types: [array, 'null', string], default: null}
  body.text[]: {types: [array, integer, string]}
  body.text[][]: {types: [integer]}
  body.input_ids: {types: [array, 'null', string], default: null}
  body.input_ids[]: {types: [array, integer, string]}
  body.input_ids[][]: {types: [integer]}
  body.sampling_params: {types: [array, object]}
  body.sampling_params.model: {types: ['null', string], default: null}
  body.sampling_params.n: {types: [integer], minimum: 1, maximum: 128, default: 1}
  body.sampling_params.max_new_tokens: {types: [integer, 'null'], minimum: 0, default: 128}
  body.sampling_params.min_new_tokens: {types: [integer], minimum: 0, default: 0}
  body.sampling_params.temperature: {types: ['null', number], minimum: 0, maximum: 100, default: null}
  body.sampling_params.top_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.sampling_params.top_k: {types: [integer, 'null'], minimum: -1, exclusiveMaximum: 2147483648, default: null}
  body.sampling_params.min_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.sampling_params.presence_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.sampling_params.frequency_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.sampling_params.repetition_penalty: {types: ['null', number], minimum: 0.01, maximum: 100, default: null}
  body.sampling_params.logit_bias: {types: [object], default: {}}
  body.sampling_params.logit_bias.*: {types: [number], minimum: -100, maximum: 100}
  body.sampling_params.sampling_seed: {types: [integer, 'null'], minimum: -9223372036854775808, exclusiveMaximum: 18446744073709551616, default: null}
  body.sampling_params.stop: {types: [array, string], maxItems: 64, default: []}
  body.sampling_params.stop[]: {types: [string], maxLength: 1024}
  body.sampling_params.stop_regex: {types: [array, string], maxItems: 8, default: []}
  body.sampling_params.stop_regex[]: {types: [string], maxLength: 256}
  body.sampling_params.stop_token_ids: {types: [array], maxItems: 256, default: []}
  body.sampling_params.stop_token_ids[]: {types: [integer]}
  body.sampling_params.ignore_eos: {types: [boolean], default: false}
  body.sampling_params.skip_special_tokens: {types: [boolean], default: true}
  body.sampling_params.no_stop_trim: {types: [boolean], default: false}
  body.sampling_params.cache_salt: {types: ['null', string], maxLength: 1024, default: null}
  body.sampling_params.top_logprobs: {types: [integer], minimum: 0, maximum: 20, default: 0}
  body.sampling_params.echo: {types: [boolean], default: false}
  body.sampling_params.response_format: {types: [object], required: [type], default: {type: text, json_schema: null}}
  body.sampling_params.response_format.type: {types: [string], choices: [text, json_object, json_schema]}
  body.sampling_params.response_format.json_schema: {types: ['null', object], default: null}
  body.sampling_params.response_format.json_schema.schema: {types: [object, string], default: {type: object}}
  body.sampling_params.json_schema: {types: ['null', object, string], default: null}
  body.sampling_params.regex: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.sampling_params.ebnf: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.sampling_params.choices: {types: [array, 'null'], minItems: 1, maxItems: 4096, default: null}
  body.sampling_params.choices[]: {types: [string]}
  body.sampling_params[]: {types: [object]}
  body.sampling_params[].model: {types: ['null', string], default: null}
  body.sampling_params[].n: {types: [integer], minimum: 1, maximum: 128, default: 1}
  body.sampling_params[].max_new_tokens: {types: [integer, 'null'], minimum: 0, default: 128}
  body.sampling_params[].min_new_tokens: {types: [integer], minimum: 0, default: 0}
  body.sampling_params[].temperature: {types: ['null', number], minimum: 0, maximum: 100, default: null}
  body.sampling_params[].top_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.sampling_params[].top_k: {types: [integer, 'null'], minimum: -1, exclusiveMaximum: 2147483648, default: null}
  body.sampling_params[].min_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.sampling_params[].presence_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.sampling_params[].frequency_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.sampling_params[].repetition_penalty: {types: ['null', number], minimum: 0.01, maximum: 100, default: null}
  body.sampling_params[].logit_bias: {types: [object], default: {}}
  body.sampling_params[].logit_bias.*: {types: [number], minimum: -100, maximum: 100}
  body.sampling_params[].sampling_seed: {types: [integer, 'null'], minimum: -9223372036854775808, exclusiveMaximum: 18446744073709551616, default: null}
  body.sampling_params[].stop: {types: [array, string], maxItems: 64, default: []}
  body.sampling_params[].stop[]: {types: [string], maxLength: 1024}
  body.sampling_params[].stop_regex: {types: [array, string], maxItems: 8, default: []}
  body.sampling_params[].stop_regex[]: {types: [string], maxLength: 256}
  body.sampling_params[].stop_token_ids: {types: [array], maxItems: 256, default: []}
  body.sampling_params[].stop_token_ids[]: {types: [integer]}
  body.sampling_params[].ignore_eos: {types: [boolean], default: false}
  body.sampling_params[].skip_special_tokens: {types: [boolean], default: true}
  body.sampling_params[].no_stop_trim: {types: [boolean], default: false}
  body.sampling_params[].cache_salt: {types: ['null', string], maxLength: 1024, default: null}
  body.sampling_params[].top_logprobs: {types: [integer], minimum: 0, maximum: 20, default: 0}
  body.sampling_params[].echo: {types: [boolean], default: false}
  body.sampling_params[].response_format: {types: [object], required: [type], default: {type: text, json_schema: null}}
  body.sampling_params[].response_format.type: {types: [string], choices: [text, json_object, json_schema]}
  body.sampling_params[].response_format.json_schema: {types: ['null', object], default: null}
  body.sampling_params[].response_format.json_schema.schema: {types: [object, string], default: {type: object}}
  body.sampling_params[].json_schema: {types: ['null', object, string], default: null}
  body.sampling_params[].regex: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.sampling_params[].ebnf: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.sampling_params[].choices: {types: [array, 'null'], minItems: 1, maxItems: 4096, default: null}
  body.sampling_params[].choices[]: {types: [string]}
  body.stream: {types: [boolean], default: false}
  body.return_logprob: {types: [boolean], default: false}
  body.logprob_start_len: {types: [integer, 'null'], minimum: -1, exclusiveMaximum: 2147483648, default: null}
  body.top_logprobs_num: {types: [integer], minimum: 0, maximum: 20, default: 0}
  body.return_text_in_logprobs: {types: [boolean], default: false}
  body.cache_salt: {types: ['null', string], maxLength: 1024, default: null}
  body.lora_path: {types: [array, 'null', string], maxItems: 2048, default: null}
  body.lora_path[]: {types: ['null', string]}
GET /model_info: {}
POST /v1/chat/completions:
  body: {types: [object], required: [messages]}
  body.model: {types: ['null', string], default: null}
  body.n: {types: [integer], minimum: 1, maximum: 128, default: 1}
  body.max_tokens: {types: [integer, 'null'], minimum: 1, default: null}
  body.min_tokens: {types: [integer], minimum: 0, default: 0}
  body.temperature: {types: ['null', number], minimum: 0, maximum: 100, default: null}
  body.top_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.top_k: {types: [integer, 'null'], minimum: -1, exclusiveMaximum: 2147483648, default: null}
  body.min_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.presence_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.frequency_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.repetition_penalty: {types: ['null', number], minimum: 0.01, maximum: 100, default: null}
  body.logit_bias: {types: [object], default: {}}
  body.logit_bias.*: {types: [number], minimum: -100, maximum: 100}
  body.seed: {types: [integer, 'null'], minimum: -9223372036854775808, exclusiveMaximum: 18446744073709551616, default: null}
  body.stop: {types: [array, string], maxItems: 64, default: []}
  body.stop[]: {types: [string], maxLength: 1024}
  body.stop_regex: {types: [array, string], maxItems: 8, default: []}
  body.stop_regex[]: {types: [string], maxLength: 256}
  body.stop_token_ids: {types: [array], maxItems: 256, default: []}
  body.stop_token_ids[]: {types: [integer]}
  body.ignore_eos: {types: [boolean], default: false}
  body.skip_special_tokens: {types: [boolean], default: true}
  body.no_stop_trim: {types: [boolean], default: false}
  body.cache_salt: {types: ['null', string], maxLength: 1024, default: null}
  body.top_logprobs: {types: [integer], minimum: 0, maximum: 20, default: 0}
  body.echo: {types: [boolean], default: false}
  body.response_format: {types: [object], required: [type], default: {type: text, json_schema: null}}
  body.response_format.type: {types: [string], choices: [text, json_object, json_schema]}
  body.response_format.json_schema: {types: ['null', object], default: null}
  body.response_format.json_schema.schema: {types: [object, string], default: {type: object}}
  body.json_schema: {types: ['null', object, string], default: null}
  body.regex: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.ebnf: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.choices: {types: [array, 'null'], minItems: 1, maxItems: 4096, default: null}
  body.choices[]: {types: [string]}
  body.lora_path: {types: ['null', string], default: null}
  body.stream: {types: [boolean], default: false}
  body.stream_options: {types: [object], default: {include_usage: false}}
  body.stream_options.include_usage: {types: [boolean], default: false}
  body.include_stop_str_in_output: {types: [boolean], default: false}
  body.max_completion_tokens: {types: [integer, 'null'], minimum: 1, default: null}
  body.messages: {types: [array], minItems: 1, maxItems: 16384}
  body.messages[]: {types: [object], required: [role]}
  body.messages[].role: {types: [string], choices: [system, developer, user, assistant, tool, function]}
  body.messages[].content: {types: [array, string], default: ''}
  body.messages[].content[]: {types: [object], required: [text, type]}
  body.messages[].content[].type: {types: [string], choices: [text]}
  body.messages[].content[].text: {types: [string]}
  body.messages[].name: {types: ['null', string], default: null}
  body.messages[].reasoning_content: {types: ['null', string], default: null}
  body.messages[].tool_calls: {types: [array], maxItems: 1024, default: []}
  body.messages[].tool_calls[]: {types: [object], required: [function]}
  body.messages[].tool_calls[].id: {types: [string], default: ''}
  body.messages[].tool_calls[].type: {types: [string], choices: [function], default: function}
  body.messages[].tool_calls[].function: {types: [object], required: [name]}
  body.messages[].tool_calls[].function.name: {types: [string]}
  body.messages[].tool_calls[].function.arguments: {types: [string], default: {}}
  body.messages[].function_call: {types: ['null', object], required: [name], default: null}
  body.messages[].function_call.name: {types: [string]}
  body.messages[].function_call.arguments: {types: [string], default: {}}
  body.messages[].tool_call_id: {types: ['null', string], default: null}
  body.tools: {types: [array], maxItems: 512, default: []}
  body.tools[]: {types: [object], required: [function]}
  body.tools[].type: {types: [string], choices: [function], default: function}
  body.tools[].function: {types: [object], required: [name]}
  body.tools[].function.name: {types: [string], minLength: 1, maxLength: 128}
  body.tools[].function.description: {types: ['null', string], default: null}
  body.tools[].function.parameters: {types: ['null', object, string], default: null}
  body.tools[].function.strict: {types: [boolean], default: false}
  body.tool_choice: {types: [object, string], choices: [auto, none, required]}
  body.parallel_tool_calls: {types: [boolean], default: true}
  body.chat_template_kwargs: {types: [object, string], default: {}}
  body.reasoning_effort: {types: ['null', string], default: null}
  body.continue_final_message: {types: [boolean], default: false}
  body.add_generation_prompt: {types: [boolean], default: true}
  body.logprobs: {types: [boolean], default: false}
  body.functions: {types: [array], maxItems: 512, default: []}
  body.functions[]: {types: [object], required: [name]}
  body.functions[].name: {types: [string], minLength: 1, maxLength: 128}
  body.functions[].description: {types: ['null', string], default: null}
  body.functions[].parameters: {types: ['null', object, string], default: null}
  body.functions[].strict: {types: [boolean], default: false}
POST /v1/completions:
  body: {types: [object], required: [prompt]}
  body.model: {types: ['null', string], default: null}
  body.n: {types: [integer], minimum: 1, maximum: 128, default: 1}
  body.max_tokens: {types: [integer, 'null'], minimum: 0, default: 16}
  body.min_tokens: {types: [integer], minimum: 0, default: 0}
  body.temperature: {types: ['null', number], minimum: 0, maximum: 100, default: null}
  body.top_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.top_k: {types: [integer, 'null'], minimum: -1, exclusiveMaximum: 2147483648, default: null}
  body.min_p: {types: ['null', number], minimum: 0, maximum: 1, default: null}
  body.presence_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.frequency_penalty: {types: [number], minimum: -2, maximum: 2, default: 0}
  body.repetition_penalty: {types: ['null', number], minimum: 0.01, maximum: 100, default: null}
  body.logit_bias: {types: [object], default: {}}
  body.logit_bias.*: {types: [number], minimum: -100, maximum: 100}
  body.seed: {types: [integer, 'null'], minimum: -9223372036854775808, exclusiveMaximum: 18446744073709551616, default: null}
  body.stop: {types: [array, string], maxItems: 64, default: []}
  body.stop[]: {types: [string], maxLength: 1024}
  body.stop_regex: {types: [array, string], maxItems: 8, default: []}
  body.stop_regex[]: {types: [string], maxLength: 256}
  body.stop_token_ids: {types: [array], maxItems: 256, default: []}
  body.stop_token_ids[]: {types: [integer]}
  body.ignore_eos: {types: [boolean], default: false}
  body.skip_special_tokens: {types: [boolean], default: true}
  body.no_stop_trim: {types: [boolean], default: false}
  body.cache_salt: {types: ['null', string], maxLength: 1024, default: null}
  body.top_logprobs: {types: [integer], minimum: 0, maximum: 20, default: 0}
  body.echo: {types: [boolean], default: false}
  body.response_format: {types: [object], required: [type], default: {type: text, json_schema: null}}
  body.response_format.type: {types: [string], choices: [text, json_object, json_schema]}
  body.response_format.json_schema: {types: ['null', object], default: null}
  body.response_format.json_schema.schema: {types: [object, string], default: {type: object}}
  body.json_schema: {types: ['null', object, string], default: null}
  body.regex: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.ebnf: {types: ['null', string], minLength: 1, maxLength: 262144, default: null}
  body.choices: {types: [array, 'null'], minItems: 1, maxItems: 4096, default: null}
  body.choices[]: {types: [string]}
  body.lora_path: {types: ['null', string], default: null}
  body.stream: {types: [boolean], default: false}
  body.stream_options: {types: [object], default: {include_usage: false}}
  body.stream_options.include_usage: {types: [boolean], default: false}
  body.include_stop_str_in_output: {types: [boolean], default: false}
  body.max_completion_tokens: {types: [integer, 'null'], minimum: 1, default: null}
  body.prompt: {types: [array, string]}
  body.prompt[]: {types: [array, integer, string]}
  body.prompt[][]: {types: [integer]}
  body.logprobs: {types: [integer, 'null'], minimum: 0, maximum: 20, default: null}
POST /tokenize:
  body: {types: [object]}
  body.model: {types: ['null', string], default: null}
  body.prompt: {types: [string]}
  body.add_special_tokens: {types: [boolean], default: true}
  body.messages: {types: [array], minItems: 1, maxItems: 16384}
  body.messages[]: {types: [object], required: [role]}
  body.messages[].role: {types: [string], choices: [system, developer, user, assistant, tool, function]}
  body.messages[].content: {types: [array, string], default: ''}
  body.messages[].content[]: {types: [object], required: [text, type]}
  body.messages[].content[].type: {types: [string], choices: [text]}
  body.messages[].content[].text: {types: [string]}
  body.messages[].name: {types: ['null', string], default: null}
  body.messages[].reasoning_content: {types: ['null', string], default: null}
  body.messages[].tool_calls: {types: [array], maxItems: 1024, default: []}
  body.messages[].tool_calls[]: {types: [object], required: [function]}
  body.messages[].tool_calls[].id: {types: [string], default: ''}
  body.messages[].tool_calls[].type: {types: [string], choices: [function], default: function}
  body.messages[].tool_calls[].function: {types: [object], required: [name]}
  body.messages[].tool_calls[].function.name: {types: [string]}
  body.messages[].tool_calls[].function.arguments: {types: [string], default: {}}
  body.messages[].function_call: {types: ['null', object], required: [name], default: null}
  body.messages[].function_call.name: {types: [string]}
  body.messages[].function_call.arguments: {types: [string], default: {}}
  body.messages[].tool_call_id: {types: ['null', string], default: null}
  body.tools: {types: [array], maxItems: 512, default: []}
  body.tools[]: {types: [object], required: [function]}
  body.tools[].type: {types: [string], choices: [function], default: function}
  body.tools[].function: {types: [object], required: [name]}
  body.tools[].function.name: {types: [string], minLength: 1, maxLength: 128}
  body.tools[].function.description: {types: ['null', string], default: null}
  body.tools[].function.parameters: {types: ['null', object, string], default: null}
  body.tools[].function.strict: {types: [boolean], default: false}
  body.tool_choice: {types: [object, string], choices: [auto, none, required]}
  body.parallel_tool_calls: {types: [boolean], default: true}
  body.chat_template_kwargs: {types: [object, string], default: {}}
  body.reasoning_effort: {types: ['null', string], default: null}
  body.continue_final_message: {types: [boolean], default: false}
  body.add_generation_prompt: {types: [boolean], default: true}
POST /detokenize:
  body: {types: [object], required: [tokens]}
  body.model: {types: ['null', string], default: null}
  body.tokens: {types: [array], maxItems: 2000000}
  body.tokens[]: {types: [integer]}
  body.skip_special_tokens: {types: [boolean], default: true}
GET /v1/models: {}
GET /v1/models/*: {}
GET /health: {}
GET /ready: {}
POST /flush_cache: {}
POST /load_lora_adapter:
  body: {types: [object], required: [lora_name, lora_path]}
  body.lora_name: {types: [string], minLength: 1, maxLength: 256}
  body.lora_path: {types: [string], minLength: 1, maxLength: 4096}
POST /unload_lora_adapter:
  body: {types: [object], required: [lora_name]}
  body.lora_name: {types: [string], minLength: 1, maxLength: 256}
GET /server_info: {}
GET /metrics: {}

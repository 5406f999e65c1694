# Release f408af9, as `python -m tests.release.surface.record` found it. Do not edit.
AuthenticationError: {bases: [SplitserveError, Exception, BaseException], signature: '(message, field=None)', attributes: [field, grpc_status, http_status], http_status: 401, grpc_status: UNAUTHENTICATED}
Candidate: {signature: '(token_id, logprob, data)', attributes: [data, logprob, token_id]}
ChatOptions: {keys: [add_generation_prompt, chat_template_kwargs, continue_final_message, parallel_tool_calls, reasoning_effort, tool_choice, tools], required: []}
Chunk: {signature: '(*, choice=0, echo=None, text='''', reasoning='''', tool_calls=(), tokens=(), finish=None)', attributes: [choice, echo, finish, logprobs, reasoning, text, token_ids, tokens, tool_calls]}
Client: {signature: '(address=''127.0.0.1:30001'', *, api_key=None, tls=False, timeout=None)'}
Client.__enter__: {}
Client.__exit__: {}
Client.close: {signature: ()}
Client.detokenize: {signature: '(token_ids, *, skip_special_tokens=True)'}
Client.generate: {signature: '(prompt, **options)', keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Client.generate_many: {signature: '(prompts, n=1, **options)', keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Client.model_info: {signature: ()}
Client.stream: {signature: '(prompt, n=1, **options)', keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Client.tokenize: {signature: '(prompt, **options)', keywords: [add_generation_prompt, chat_template_kwargs, continue_final_message, parallel_tool_calls, reasoning_effort, tool_choice, tools]}
Completion: {signature: '(*, choice=0, echo=None, text='''', reasoning='''', tool_calls=(), tokens=(), finish)', attributes: [choice, echo, finish, logprobs, reasoning, text, token_ids, tokens, tool_calls]}
DeadlineError: {bases: [SplitserveError, Exception, BaseException], signature: '(message, field=None)', attributes: [field, grpc_status, http_status], http_status: 504, grpc_status: DEADLINE_EXCEEDED}
Echo: {signature: '(text, tokens)', attributes: [text, tokens]}
Engine: {bases: [RuntimeEndpoint], signature: '(model=None, **flags)', attributes: [url]}
Engine.__enter__: {}
Engine.__exit__: {}
Engine.batches: {signature: (calls)}
Engine.begin: {signature: (session)}
Engine.chat: {signature: '(messages, n=1, **options)', keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Engine.chat_async: {signature: '(messages, n=1, **options)', awaited: true, keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Engine.close: {signature: ()}
Engine.end: {signature: (session)}
Engine.flush_cache: {signature: ()}
Engine.generate: {signature: '(prompts, n=1, **options)', keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Engine.generate_async: {signature: '(prompts, n=1, **options)', awaited: true, keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Engine.get_server_info: {signature: ()}
Engine.render: {signature: (turns)}
Engine.run: {signature: '(calls, session)'}
Engine.shutdown: {signature: ()}
Engine.stream: {signature: '(prompt, n=1, **options)', keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Engine.stream_async: {signature: '(prompt, n=1, **options)', keywords: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p]}
Finish: {signature: '(reason, prompt_tokens, completion_tokens, trace, matched_stop=None)', attributes: [completion_tokens, matched_stop, prompt_tokens, reason, trace]}
Function: {signature: '(func, num_api_spec_tokens=None)', attributes: [func]}
Function.__call__: {signature: '(*args, backend=None, stream=False, **keywords)'}
Function.bind: {signature: (**arguments)}
Function.run: {signature: '(*args, backend=None, stream=False, **keywords)', keywords: [max_tokens, max_new_tokens, min_tokens, n, seed, ignore_eos, stop, stop_token_ids, stop_regex, temperature, top_p, top_k, min_p, frequency_penalty, presence_penalty, repetition_penalty, return_logprob, logprob_start_len, top_logprobs_num, return_text_in_logprobs, retention_seconds, cache_salt, model]}
Function.run_async: {signature: '(*args, backend=None, stream=False, **keywords)', awaited: true}
Function.run_batch: {signature: '(batch_kwargs, *, backend=None, num_threads=''auto'', progress_bar=False, generator_style=False, **options)'}
Function.run_batch_async: {signature: '(batch_kwargs, *, backend=None, num_threads=''auto'', progress_bar=False, **options)', awaited: true}
GenerateOptions: {keys: [add_generation_prompt, cache_salt, chat_template_kwargs, choices, continue_final_message, ebnf, echo, frequency_penalty, ignore_eos, json_schema, logit_bias, max_tokens, min_p, min_tokens, model, no_stop_trim, parallel_tool_calls, presence_penalty, reasoning_effort, regex, repetition_penalty, seed, skip_special_tokens, stop, stop_regex, stop_token_ids, temperature, tool_choice, tools, top_k, top_logprobs, top_p], required: []}
InvalidRequestError: {bases: [SplitserveError, Exception, BaseException], signature: '(message, field=None)', attributes: [field, grpc_status, http_status], http_status: 400, grpc_status: INVALID_ARGUMENT}
Message: {keys: [content, name, reasoning_content, role, tool_call_id, tool_calls], required: [role]}
ModelInfo: {signature: '(name, max_length, vocabulary_size, end_token_ids, adapters=())', attributes: [adapters, end_token_ids, max_length, name, vocabulary_size]}
NotFoundError: {bases: [SplitserveError, Exception, BaseException], signature: '(message, field=None)', attributes: [field, grpc_status, http_status], http_status: 404, grpc_status: NOT_FOUND}
OpenAI: {signature: '(model_name, is_chat_model=None, **client)'}
OpenAI.batches: {signature: (calls)}
OpenAI.begin: {signature: (session)}
OpenAI.end: {signature: (session)}
OpenAI.flush_cache: {signature: ()}
OpenAI.get_server_info: {signature: ()}
OpenAI.render: {signature: (turns)}
OpenAI.run: {signature: '(calls, session)'}
OverloadedError: {bases: [SplitserveError, Exception, BaseException], signature: '(message, field=None)', attributes: [field, grpc_status, http_status], http_status: 429, grpc_status: RESOURCE_EXHAUSTED}
ProgramState: {attributes: [ret_value]}
ProgramState.__contains__: {}
ProgramState.__getitem__: {}
ProgramState.__iadd__: {}
ProgramState.__setitem__: {}
ProgramState.assistant: {signature: (content=None)}
ProgramState.cancel: {signature: ()}
ProgramState.copy: {signature: ()}
ProgramState.error: {signature: ()}
ProgramState.fork: {signature: (size=1)}
ProgramState.get_async: {signature: (name), awaited: true}
ProgramState.get_meta_info: {signature: (name)}
ProgramState.get_var: {signature: (name)}
ProgramState.messages: {signature: ()}
ProgramState.set_var: {signature: '(name, value)'}
ProgramState.sync: {signature: ()}
ProgramState.system: {signature: (content=None)}
ProgramState.text: {signature: ()}
ProgramState.text_async_iter: {signature: '(var_name=None, return_meta_data=False)'}
ProgramState.text_iter: {signature: (var_name=None)}
ProgramState.user: {signature: (content=None)}
ProgramState.var_scope: {signature: (name)}
ProgramStateGroup: {bases: [Sequence], attributes: [states]}
ProgramStateGroup.__getitem__: {}
ProgramStateGroup.__iadd__: {}
ProgramStateGroup.__len__: {}
ProgramStateGroup.__setitem__: {}
ProgramStateGroup.join: {signature: (mode='gather_variable')}
Runtime: {is Engine: true}
RuntimeEndpoint: {signature: '(base_url=''http://127.0.0.1:30000'', api_key=None, verify=None, *, grpc_address=None, admin_api_key=None)', attributes: [url]}
RuntimeEndpoint.__enter__: {}
RuntimeEndpoint.__exit__: {}
RuntimeEndpoint.batches: {signature: (calls)}
RuntimeEndpoint.begin: {signature: (session)}
RuntimeEndpoint.close: {signature: ()}
RuntimeEndpoint.end: {signature: (session)}
RuntimeEndpoint.flush_cache: {signature: ()}
RuntimeEndpoint.get_server_info: {signature: ()}
RuntimeEndpoint.render: {signature: (turns)}
RuntimeEndpoint.run: {signature: '(calls, session)'}
ScoredToken: {signature: '(token_id, logprob, data, top=())', attributes: [data, logprob, token_id, top]}
SplitserveError: {bases: [Exception, BaseException], signature: '(message, field=None)', attributes: [field, grpc_status, http_status], http_status: 500, grpc_status: INTERNAL}
StartupError: {bases: [Exception, BaseException]}
ToolCall: {signature: '(index, id, name, arguments)', attributes: [arguments, id, index, name]}
Trace: {signature: '(cached=0, computed=0, transferred=0, queue_ms=0, prefill_ms=0, transfer_ms=0, decode_ms=0, drafted=0, accepted=0, cached_host=0, cached_storage=0)', attributes: [accepted, cached, cached_host, cached_storage, computed, decode_ms, drafted, prefill_ms, queue_ms, transfer_ms, transferred]}
Trace.read: {signature: (message)}
UnavailableError: {bases: [SplitserveError, Exception, BaseException], signature: '(message, field=None)', attributes: [field, grpc_status, http_status], http_status: 503, grpc_status: UNAVAILABLE}
assistant: {signature: (content='')}
assistant_begin: {signature: ()}
assistant_end: {signature: ()}
flush_cache: {signature: (backend=None)}
function: {signature: '(func=None, num_api_spec_tokens=None)'}
gen: {signature: '(name=None, max_tokens=None, *, regex=None, json_schema=None, schema=None, dtype=None, choices=None, choices_method=None, **options)', keywords: [max_tokens, max_new_tokens, min_tokens, n, seed, ignore_eos, stop, stop_token_ids, stop_regex, temperature, top_p, top_k, min_p, frequency_penalty, presence_penalty, repetition_penalty, return_logprob, logprob_start_len, top_logprobs_num, return_text_in_logprobs]}
gen_int: {signature: '(name=None, max_tokens=None, **options)'}
gen_string: {signature: '(name=None, max_tokens=None, **options)'}
get_server_info: {signature: (backend=None)}
greedy_token_selection: {}
image: {signature: (*source)}
select: {signature: '(name=None, choices=None, temperature=0.0, choices_method=token_length_normalized)'}
set_default_backend: {signature: (backend)}
system: {signature: (content='')}
system_begin: {signature: ()}
system_end: {signature: ()}
token_length_normalized: {}
unconditional_likelihood_normalized: {}
user: {signature: (content='')}
user_begin: {signature: ()}
user_end: {signature: ()}
video: {signature: (*source)}

"""The APIs that callers speak, with one folder for each. Such an API is called a dialect.

A dialect turns a caller's request into a `GenerationJob`, and the pipeline's chunks into its reply.

- `openai/`: OpenAI's chat completions, completions and models, and the tokenizer routes.
- `responses/`: OpenAI's Responses API.
- `anthropic/`: Anthropic's Messages API.
- `sglang/`: SGLang's native `/generate` and `/model_info`.
- `pooling/`: embeddings and reranking.
- `console/`: the pages for a browser, which are the console and the API's reference.
- `grpc/`: our own gRPC API, which the Python client and programs use.
- `http/`: the HTTP server, its admin routes, and what the HTTP dialects share.
- `request_context`: a request's id and trace headers, over either protocol.
- `reply_work`: keeps the converting of large chunks off the event loop.

No dialect imports another.
"""

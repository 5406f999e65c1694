apiVersion: v2
name: splitserve
description: An LLM server that splits prefill from decode and never changes an answer.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep action

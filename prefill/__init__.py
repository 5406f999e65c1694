"""The prefill role: computes prompts and leases their pages."""

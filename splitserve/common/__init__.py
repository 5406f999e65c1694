"""Small pure functions that several packages must compute alike. Nothing here does I/O.

- `page_hash` identifies a KV page by its content, for workers, tiers and the router.
- `transcript` is a program's text, for the program frontend and the gateway.
- `meta_info` describes a reply as SGLang does, for the same two.
- `arithmetic` has ceiling division.
"""

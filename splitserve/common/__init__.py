"""Small pure functions that several packages must compute alike. Nothing here does I/O.

- `page_hash` identifies a KV page by its content, for workers, tiers and the router.
- `transcript` is a program's text, for the program frontend and the gateway.
- `image_marks` is what stands for an image in such a text.
- `meta_info` describes a reply as SGLang does, also for the frontend and the gateway.
- `arithmetic` has ceiling division.
"""

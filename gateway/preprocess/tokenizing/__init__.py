"""Converts between text and token ids in small pieces, so that the budget can count the work.

- `encoder`: tokenizes a text in overlapping pieces, with the ids of the whole.
- `runs`: finds the long runs of like characters in which those pieces need more care.
- `escaping`: tokenizes a chat so that only its template's control tokens are real.
- `decoder`: turns token ids back into text.
"""

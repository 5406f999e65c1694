"""Turns a worker's tokens into the text and tool calls of a reply."""

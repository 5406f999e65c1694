"""The decode role: gets the pages of a prompt, then generates."""

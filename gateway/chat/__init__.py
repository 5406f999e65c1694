"""All that differs between the chat formats of model families."""

"""The program language: SGLang's frontend, with a runtime that knows its structure."""

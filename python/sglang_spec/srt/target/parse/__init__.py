"""PARSE inside a target: a drafter writes the whole answer, and the target judges it."""

"""DSpark: a small head that drafts a block of tokens from the target's own hidden states."""

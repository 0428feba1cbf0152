"""The training loop, and the adapter that teaches a drafter to guess like its target."""

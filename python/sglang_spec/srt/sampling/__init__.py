"""What makes a text depend on its request alone, and not on batches or blocks of tokens."""

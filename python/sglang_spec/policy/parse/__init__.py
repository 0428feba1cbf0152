"""What PARSE decides: how to get a whole answer, and which of its prefixes to judge."""

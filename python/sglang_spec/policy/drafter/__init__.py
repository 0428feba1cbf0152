"""What a drafter decides: what to compute next, and how much its own users can spare."""

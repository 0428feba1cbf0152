"""What runs in the HTTP process: checks of requests, our routes, and additions to responses."""

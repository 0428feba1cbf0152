"""Fails only for a server that is not ready and cannot generate a token.

After one /health_generate that timed out, SGLang fails /ready until another succeeds.
"""

import http.client
import sys


def passes(path: str) -> bool:
    # Unlike urllib, this ignores a proxy that the pod may have for its downloads.
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", path)
    return connection.getresponse().status == 200


sys.exit(0 if passes("/ready") or passes("/health_generate") else "The server generates no token.")

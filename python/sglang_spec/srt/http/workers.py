"""What SGLang's tokenizer workers (`--tokenizer-worker-num`) lack of a single HTTP process."""

import os
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import ShutdownReq
from sglang.srt.plugins import load_plugins
from sglang.srt.utils.auth import add_api_key_middleware

from sglang_spec.srt.options import options_of
from sglang_spec.srt.releases.targets import release_of

Original = Callable[..., Any]


class _PluginLoader:
    """A worker loads no plugins. It does unpickle the server's arguments, and with them this."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return load_plugins, ()


def equip(server_args: Any) -> None:
    """Runs in the main process, and then in each worker."""
    server_args._spectre_loader = _PluginLoader()
    # uvicorn would replace, again and again, a worker that takes over 10 s to import SGLang.
    os.environ.setdefault("SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT", "300")
    # SGLang's workers ignore the admin key, so anyone could change our settings.
    is_exposed = server_args.admin_api_key and not release_of().workers_check_keys
    if options_of(server_args).role is not None and is_exposed:
        from sglang.srt.entrypoints.http_server import app

        app.middleware_stack = None  # the first request builds it again
        add_api_key_middleware(app, api_key=None, admin_api_key=server_args.admin_api_key)


def spare_scheduler(original: Original, worker: Any, message: Any) -> None:
    """The main process ends the scheduler, once every worker has exited."""
    if not isinstance(message, ShutdownReq):
        original(worker, message)

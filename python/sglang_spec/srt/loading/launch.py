"""Reads our flags, and applies the patches that they call for in each process."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import FLAGS, Options, add_flags, read_options
from sglang_spec.config.values import take_flags
from sglang_spec.dspark import config as head
from sglang_spec.srt import register
from sglang_spec.srt.cpu import footprint, platform
from sglang_spec.srt.http import redaction
from sglang_spec.srt.loading.compatibility import adapt_server_args, check_backends
from sglang_spec.srt.options import attach, options_of
from sglang_spec.srt.patches.patch import Scope
from sglang_spec.srt.releases import version

Original = Callable[..., Any]


def add_cli_args(original: Original, parser: argparse.ArgumentParser) -> None:
    original(parser)
    add_flags(parser)


@contextlib.contextmanager
def _stopping_in_one_line() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise SystemExit(f"sglang-spec: {error}") from None


@_stopping_in_one_line()
def convert_config(original: Original, merger: Any, config: dict[Any, Any]) -> Any:
    others = dict(config)
    return take_flags(others, FLAGS) + original(merger, others)


@_stopping_in_one_line()
def from_cli_args(original: Original, cls: type, args: argparse.Namespace) -> Any:
    options = read_options(args)
    if options == Options():
        return original(cls, args)
    if not version.is_supported():
        raise ConfigError(f"this release needs {version.requirement()}, not {version.installed()}.")
    options = adapt_server_args(args, options, on_cpu=platform.is_active())
    _register_algorithm(options)
    server_args = original(cls, args)
    attach(server_args, options)
    return server_args


def publish(original: Original, server_args: Any, **kwargs: Any) -> Any:
    options = options_of(server_args)
    _register_algorithm(options)
    context = original(server_args, **kwargs)
    if (process := kwargs.get("role")) in ("scheduler", "tokenizer", "detokenizer"):
        register.require(scopes := _scopes(options, server_args), process)
        if process == "scheduler" and "sampling" in scopes:
            from sglang_spec.srt.sampling import sampler

            sampler.install()
        if process == "tokenizer" and options.role is not None:
            from sglang_spec.srt.http import routes

            _check_model(server_args, options)
            redaction.remember_keys(server_args)
            routes.install()
        if process == "tokenizer" and scopes and server_args.tokenizer_worker_num > 1:
            from sglang_spec.srt.http import workers

            workers.equip(server_args)
    if platform.is_active():
        footprint.shrink()
        if process == "tokenizer" and server_args.numa_node is None:
            footprint.share_imports()
    return context


@_stopping_in_one_line()
def _check_model(server_args: Any, options: Options) -> None:
    """Here the launch has yet to start a process or read a weight."""
    from sglang.srt.arg_groups.model_override_base import model_config_of

    from sglang_spec.srt.http import adapters
    from sglang_spec.srt.models import require_rollback

    require_rollback(model := model_config_of(server_args), options)
    check_backends(options)
    adapters.admit_at_launch(options.draft_adapter)
    if options.dspark_path:
        head.check_target(head.locate(options.dspark_path), model.model_path, model.hf_text_config)


def _scopes(options: Options, server_args: Any) -> set[Scope]:
    scopes: set[Scope] = {"cpu"} if platform.is_active() else set()
    if options.role is not None:
        scopes |= {"roles", options.role}
    if scopes:
        scopes.add("requests")
        if server_args.grammar_backend == "outlines":
            scopes.add("outlines")
    if options.dspark_path or options.record_path:
        scopes.add("features")
    if options.parse != "off":
        scopes.add("parse")
    # A drafter's own users keep the sampler that they had.
    if "cpu" in scopes or options.role == "target" or options.invariant_sampling:
        scopes.add("sampling")
    return scopes


def _register_algorithm(options: Options) -> None:
    if options.role == "target":
        from sglang_spec.srt.target import algorithm

        algorithm.register()

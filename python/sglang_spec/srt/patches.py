"""The register of every change that we make to SGLang.

Each hook wraps its target: it is called with the original, and then the original's arguments.
A launch with no flag of ours gets only the `always` patches, plus the `cpu`, `requests` and
`sampling` ones where stock SGLang could not have started.
"""

import dataclasses
from typing import Literal

from sglang_spec.srt.releases.targets import release_of

Scope = Literal[
    "always", "cpu", "requests", "sampling", "roles", "target", "features", "parse", "draft"
]
Process = Literal["every", "scheduler", "tokenizer", "detokenizer"]


@dataclasses.dataclass(frozen=True)
class Patch:
    scope: Scope
    process: Process
    target: str
    hook: str
    reason: str


def _group(scope: Scope, process: Process, module: str, *rows: tuple[str, str, str]) -> list[Patch]:
    return [
        Patch(scope, process, f"sglang.srt.{target}", f"sglang_spec.srt.{module}:{hook}", reason)
        for target, hook, reason in rows
    ]


_SCHEDULER = "managers.scheduler.Scheduler"
_COMPONENTS = "managers.scheduler_components"
_TOKENIZER = "managers.tokenizer_manager.TokenizerManager"
_OLLAMA = "entrypoints.ollama.serving.OllamaServing"
_WEIGHTS = "model_executor.model_runner_components"
_WEIGHT_ACCESS = (
    f"{_WEIGHTS}.weight_updater.WeightUpdater.update_weights_from_disk",
    f"{_WEIGHTS}.weight_updater.WeightUpdater.update_weights_from_tensor",
    f"{_WEIGHTS}.weight_updater.WeightUpdater.update_weights_from_ipc",
    f"{_WEIGHTS}.weight_updater.WeightUpdater.load_weights_from_distributed",
    f"{_WEIGHTS}.weight_exporter.WeightExporter.get_weights_by_name",
    f"{_WEIGHTS}.weight_exporter.WeightExporter.save_sharded_model",
    f"{_WEIGHTS}.weight_exporter.WeightExporter.save_remote_model",
    f"{_WEIGHTS}.weight_exporter.WeightExporter.send_weights_to_remote_instance",
)

# fmt: off
PATCHES = (
    *_group("always", "every", "launch",
        ("server_args.ServerArgs.add_cli_args", "add_cli_args",
         "Plugins have no way to add flags."),
        ("server_args.ServerArgs.from_cli_args", "from_cli_args",
         "ServerArgs drops flags that it does not know."),
        ("utils.server_args_config_parser.ConfigArgumentMerger._convert_config_to_args",
         "convert_config", "It spells YAML's `off` and lists as none of our flags takes them."),
        ("runtime_context.publish", "publish",
         "Plugins load before a child process knows its arguments; here it does."),
    ),
    *_group("cpu", "scheduler", "cpu.hooks",
        ("distributed.bootstrap._bind_threads_if_cpu", "skip",
         "It demands a NUMA node per rank, for a binding that only SGLang's CPU build applies."),
        ("distributed.bootstrap._init_cpu_threads_env", "set_threads",
         "The thread count must follow CPU affinity and the container's quota."),
        ("distributed.parallel_state.init_model_parallel_group", "without_nccl",
         "It starts NCCL wherever that is installed, even with no GPU."),
        ("layers.moe.utils.should_use_dp_reduce_scatterv", "skip",
         "Only NCCL has that collective."),
        ("disaggregation.common.conn.CommonKVSender.__init__", "send_without_cuda",
         "A prefill server would hand its KV's addresses over with a CUDA event."),
        ("utils.common.is_shm_available", "skip",
         "On Arm it assumes the shared-memory collectives of SGLang's CPU build."),
        ("utils.common.get_free_cpu_memory", "free_memory",
         "It counts cached model files against a container, and knows only the root cgroup."),
        ("mem_cache.allocation.get_last_loc", "last_slots",
         "It picks Triton for every attention backend that it does not know by name."),
        ("model_loader.loader._initialize_model", "build_without_cuda",
         "Qwen3-Next asks for the current device of whatever accelerator torch was built for."),
        ("layers.attention.attention_registry.attn_backend_wrapper", "with_delta_rule",
         "Its linear attention needs Triton, or the operators of SGLang's CPU build."),
        *((target, "with_stored_layout", "Our kernels keep weights in another order.")
          for target in _WEIGHT_ACCESS),
    ),
    Patch("cpu", "scheduler",
          "sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add",
          "sglang_spec.srt.cpu.moe:add_shared_expert", "It is a Triton kernel, even on a CPU."),
    *_group("cpu", "every", "cpu.platform",
        ("arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer", "tracks_states",
         "It asks only a platform that is no CPU whether it can cache recurrent states."),
    ),
    *_group("cpu", "scheduler", "cpu.lora",
        ("model_executor.model_runner.ModelRunner.init_lora_manager", "wrap_layers",
         "Its layers pin memory, and its output head reads a weight that our kernels reorder."),
    ),
    *_group("cpu", "scheduler", "cpu.logprobs",
        ("layers.logprob_processor.get_top_logprobs_raw", "break_ties",
         "Which of equally likely tokens it lists depends on the rest of the batch."),
        ("layers.logprob_processor.get_top_logprobs_chunk", "break_ties",
         "The same holds for a prompt's tokens."),
        ("layers.logprob_processor.compute_spec_logprobs", "break_ties",
         "The same holds for a verify's tokens."),
    ),
    *_group("requests", "tokenizer", "validation",
        (f"{_TOKENIZER}.generate_request", "check_request",
         "All routes pass through it, and some pass on values that would end the scheduler."),
        (f"{_TOKENIZER}._validate_one_request", "check_prompt",
         "It lets through an empty prompt, and token ids that the model does not have."),
    ),
    *_group("requests", "tokenizer", "ollama",
        *((f"{_OLLAMA}.{handler}", "report_errors", "A bad request gets a 500, or a cut stream.")
          for handler in ("handle_chat", "handle_generate")),
        (f"{_OLLAMA}._convert_options_to_sampling_params", "rename_seed",
         "It passes `seed` on under a name that SGLang does not know."),
    ),
    *_group("sampling", "scheduler", "releases.v0_5",
        ("sampling.sampling_batch_info.SamplingBatchInfo.from_schedule_batch", "prepare_sampling",
         "Seeds are ignored by default, and a retracted request forgets its penalties."),
        ("sampling.penaltylib.orchestrator.BatchedPenalizerOrchestrator.apply", "apply_penalties",
         "Without the overlap scheduler, penalties apply in an order that varies by launch."),
        (f"{_SCHEDULER}.update_running_batch", "count_latest_tokens",
         "With the overlap scheduler, penalties lag by a token, or not, as prefills come."),
    ),
    *_group("sampling", "scheduler", "releases.v1_0",
        ("sampling.sampling_params_pool._deterministic", "seed_every_row",
         "Seeds are ignored under speculation, and elsewhere depend on the rest of the batch."),
        ("sampling.sampling_params_pool._seed", "our_seed",
         "A drafter must be told the seed, also of a request that came without one."),
    ),
    *_group("sampling", "tokenizer", "releases.v1_0",
        ("sampling.sampling_params.SamplingParams.for_sample", "share_params",
         "The n samples of a seeded request must be the same on every release."),
    ),
    *_group("target", "scheduler", "releases.v1_0",
        (f"{_COMPONENTS}.batch_result_processor.SchedulerBatchResultProcessor.resolve_output_ids",
         "settle_first", "A block of tokens must end at its stop before SGLang reads it."),
        ("mem_cache.allocation_sizing.get_req_to_token_row_width", "widen_table",
         "It goes by the KV that a step reserves, but padding needs columns too."),
        ("model_executor.forward_batch_info.ForwardBatch.init_new", "pass_ragged_layout",
         "The model's worker cannot be told that a batch has chains of varying length."),
    ),
    *_group("sampling", "tokenizer", "sampler",
        (f"{_TOKENIZER}._send_one_request", "vary_seeds",
         "With seeds in force, the n samples of a seeded request would all be the same."),
    ),
    *_group("sampling", "tokenizer", "prefill_only",
        (f"{_TOKENIZER}.add_logprob_to_meta_info", "drop_unused_token",
         "With speculation, or in a mixed batch, it reports a token where none was asked for."),
    ),
    *_group("sampling", "scheduler", "streaming",
        ("managers.schedule_batch.Req.check_match_stop_str_prefix", "hold_back_stops",
         "It streams the start of a stop string if a token ends inside the next character."),
    ),
    *_group("sampling", "detokenizer", "streaming",
        ("managers.detokenizer_manager.DetokenizerManager._decode_batch_token_id_output",
         "never_resend", "It streams text twice if blocks of tokens end inside a character."),
    ),
    *_group("roles", "scheduler", "role",
        (f"{_SCHEDULER}.__init__", "start",
         "A role needs the finished scheduler: its pools, its tokenizer and its idle sleeper."),
        (f"{_SCHEDULER}.ingest_requests", "ingest_requests",
         "The scheduler's loop has no place for a plugin's own I/O."),
        (f"{_SCHEDULER}.get_internal_state", "get_internal_state",
         "It carries our status to the HTTP process."),
        (f"{_SCHEDULER}.set_internal_state", "set_internal_state",
         "It carries changed settings to every rank."),
    ),
    *_group("roles", "tokenizer", "bodies",
        ("entrypoints.grpc_bridge.RuntimeHandle._run_openai_request", "keep_grpc_body",
         "Over gRPC, a prediction or a misplaced opt-out would be dropped before we see it."),
    ),
    *_group("roles", "tokenizer", "keys",
        ("sampling.watermarking.core.redact_watermark_secrets", "redact",
         "`/server_info` would give the admin key to whoever has the API key."),
    ),
    *_group("roles", "tokenizer", "workers",
        ("managers.multi_tokenizer_mixin.TokenizerWorker._dispatch_to_scheduler", "spare_scheduler",
         "On SIGTERM, the first worker to be idle would cut the other workers' requests."),
    ),
    *_group("roles", "scheduler", "memory",
        ("distributed.bootstrap.measure_pre_model_load_memory", "require_room",
         "It would fill what another server has left of a GPU, and one would fail under load."),
    ),
    *_group("target", "every", "target.algorithm",
        ("arg_groups.lora_hook.check_lora_speculative_compatibility", "allow_lora",
         "It allows LoRA only with the algorithms that it names."),
    ),
    *_group("target", "scheduler", "target.mixed",
        (f"{_COMPONENTS}.batch_result_processor.SchedulerBatchResultProcessor."
         "_append_prefill_hidden_states", "append_hidden_states",
         "It returns a token's states from a mixed batch in the form of a prompt's."),
    ),
    *_group("target", "scheduler", "target.stops",
        ("managers.schedule_batch.Req.update_finish_state", "update_finish_state",
         "On a block of tokens, stock ranks stop conditions by kind, not by which came first."),
    ),
    *_group("target", "scheduler", "target.kv",
        ("mem_cache.allocation_sizing.get_alloc_reserve_per_decode", "reserve_per_decode",
         "Stock reserves two full drafts, and so retracts requests that plain decoding would not."),
        ("speculative.spec_utils.spec_prepare_for_decode", "prepare_for_decode",
         "Room for drafts is taken only where there is some, and on the scheduler's own stream."),
    ),
    *_group("target", "scheduler", "target.hooks",
        (f"{_COMPONENTS}.batch_result_processor.SchedulerBatchResultProcessor."
         "_resolve_spec_v2_tokens", "resolve_tokens",
         "A block of tokens must end at its stop, and a request may have sat the round out."),
        (f"{_COMPONENTS}.metrics_reporter.SchedulerMetricsReporter.report_decode_stats",
         "report_decode_stats", "Its accept rate assumes drafts of one fixed length."),
        (f"{_COMPONENTS}.weight_updater.SchedulerWeightUpdaterManager."
         "record_weight_version_after_update", "forget_answers",
         "New weights empty the memory of answers, even if the caller keeps the prefix cache."),
    ),
    *_group("target", "scheduler", "inputs",
        ("model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info",
         "capture_ragged", "Only built-in algorithms are captured with chains of varying length."),
    ),
    *_group("target", "scheduler", "graphs",
        ("model_executor.runner.base_cuda_graph_runner.get_batch_sizes_to_capture",
         "limit_graph_sizes", "It would capture the largest batch with the widest drafts."),
        ("model_executor.runner.eager_runner.EagerRunner._autotune_buffers", "limit_warm_up",
         "It would tune kernels on thousands of requests with the widest drafts."),
    ),
    *_group("target", "tokenizer", "target.hooks",
        (f"{_TOKENIZER}._calculate_spec_decoding_metrics", "correct_meta_info",
         "Its figures assume drafts of one fixed length."),
    ),
    *_group("target", "tokenizer", "prediction",
        (f"{_TOKENIZER}._wait_one_response", "add_to_meta_info",
         "It has both a sample's tokens and the HTTP request whose usage they count in."),
        ("entrypoints.openai.serving_base.OpenAIServingBase.handle_request", "add_to_usage",
         "SGLang's usage has no fields for a prediction."),
    ),
    *_group("target", "tokenizer", "target.stream",
        ("entrypoints.openai.serving_chat.OpenAIServingChat._generate_stream_content",
         "token_by_token", "Tool-call and reasoning parsers lose text that comes in blocks."),
    ),
    *_group("features", "scheduler", "target.hidden_states",
        ("model_executor.forward_batch_info.get_server_return_hidden_states_mode",
         "capture_every_token", "SGLang's flag for this would also offer the states to clients."),
    ),
    *_group("features", "scheduler", "target.head",
        ("model_executor.pool_configurator.DefaultPoolConfigurator._compute_cell_size",
         "add_head_kv", "It leaves room only for the KV of its own draft models."),
    ),
    *_group("parse", "scheduler", "target.hooks",
        (f"{_COMPONENTS}.output_streamer._GenerationStreamAccumulator.accept", "skip_empty_chunks",
         "It would stream an empty chunk in each round that a request sits out."),
    ),
    *_group("parse", "tokenizer", "target.parse.http_hooks",
        (f"{_TOKENIZER}.generate_request", "generate_request",
         "All routes pass through it, and only some can say that an answer was judged."),
        (f"{_TOKENIZER}.update_request_meta_info", "take_report",
         "A plugin's data can leave the scheduler only as a list, with a value for each token."),
        (f"{_TOKENIZER}._calculate_spec_decoding_metrics", "add_report",
         "It is where a finished request's `meta_info` is completed."),
        ("entrypoints.openai.serving_base.OpenAIServingBase.handle_request", "tell_openai_clients",
         "OpenAI responses have a closed set of fields."),
    ),
    *_group("draft", "scheduler", "drafter.hooks",
        ("mem_cache.memory_pool.ReqToTokenPool.__init__", "add_draft_rows",
         "A draft request keeps its row of the table, which must not be one of the users'."),
        ("model_executor.model_runner.ModelRunner.forward", "forward",
         "Draft rows join the users' decode steps, unseen by the scheduler and its metrics."),
        (f"{_SCHEDULER}.flush_cache", "flush_cache",
         "A flush resets the allocator, so drafts must give their KV back first."),
        (f"{_COMPONENTS}.pool_stats_observer.SchedulerPoolStatsObserver._get_token_info",
         "token_info", "Draft KV would count as the owner's load, and as a leak when idle."),
    ),
    *_group("draft", "tokenizer", "routes",
        ("managers.tokenizer_manager.SignalHandler.sigterm_handler", "drain",
         "On SIGTERM, targets must move away while the server finishes its own requests."),
    ),
)
# fmt: on


def patches_for(version: str) -> list[Patch]:
    """Those that a release of SGLang needs, with the names that it has for their targets."""
    release, patches = release_of(version), []
    for patch in PATCHES:
        is_for_another = ".releases." in patch.hook and f".{release.module}:" not in patch.hook
        name = patch.target.removeprefix("sglang.srt.")
        if not is_for_another and (target := release.moved.get(name, name)):
            patches.append(dataclasses.replace(patch, target=patch.target.replace(name, target)))
    return patches

"""What can make drafts scarce, each with the sentence that an operator reads."""

# A drafter names one of these to its targets.
OF_A_DRAFTER = {
    "paused": "The drafter is paused, or shutting down. Set its `state` to `on` to resume.",
    "users": "Drafting has used up what the drafter's own users may lose. Raise "
    "--spectre-tenant-slowdown on the drafter, or add a drafter.",
    "kv": "The drafter has no more KV to lend. Raise --spectre-draft-kv-share or "
    "--max-total-tokens on the drafter, or lower --spectre-prompt-keep on the target.",
    "cap": "The drafter holds as many requests as its owner allows. Raise "
    "--spectre-max-batch-size on the drafter, or add a drafter.",
}
OF_A_TARGET = {
    "state": "The target does not use drafts in this state. Set its `state` to `on`.",
    "no_drafter": "No drafter answers. Check --spectre-drafters, and each drafter's `reason`.",
    "price": "At this load, verifying a draft token costs the target more than it gains. Lower "
    "--max-running-requests, or add a target; --spectre-verify-budget full drafts at a loss.",
    "network": "The round trip to the drafter takes much of a step. Name a nearer drafter in "
    "--spectre-drafters.",
    "slow_drafter": "A step of the drafter takes as long as one of the target. Name a smaller "
    "model, or one on quieter hardware, in --spectre-drafters.",
    "hit_rate": "The drafter is seldom right about these requests. Name a closer relative of the "
    "target's model in --spectre-drafters.",
    "interference": "Drafting slows the target's steps by more than it gains, since both use the "
    "same processor or memory. Give the drafter hardware of its own.",
}
# These say why most of the latest requests got no drafts. No drafter could have helped the first.
OF_REQUESTS = {
    "opt_out": 'The latest requests said `"spectre": false`. With `"local"` they would get the '
    "drafts that need no drafter.",
    "local": "The latest requests were kept from drafters, and little of their text was known. "
    "Send a salt or a prediction, or loosen --spectre-remote. Behind SGLang's router, that flag "
    "must be given.",
    "unsupported": "The latest requests were of a kind that gets no drafts, such as those with "
    "images. Each answer's `meta_info.spectre` names its reason.",
    "kv_full": "The target had no KV to spare for drafts. Raise --max-total-tokens, or lower "
    "--max-running-requests.",
}
OF_ROUNDS = {
    "drafter_prefill": "The drafter was still reading the prompts. Lower --spectre-prompt-keep, or "
    "add a drafter.",
    "drafter_busy": "No drafter had room for the latest requests. Add a drafter.",
    "not_worth_it": "The latest requests' drafts were too few or too unsure to pay at that load. "
    "Name a closer relative of the target's model in --spectre-drafters, or lower the load.",
}
# The reasons in `sglang_spec_fallbacks_total` that are not themselves the names of causes.
OF_A_FALLBACK = dict.fromkeys(
    ("multimodal", "logit_processor", "routed_experts", "grammar", "undescribable"), "unsupported"
)


def describe(cause: str) -> dict[str, str] | None:
    """None if nothing limits drafting, or if a peer names a cause that we do not know."""
    advice = (OF_A_DRAFTER | OF_A_TARGET | OF_REQUESTS | OF_ROUNDS).get(cause)
    return {"cause": cause, "advice": advice} if advice else None

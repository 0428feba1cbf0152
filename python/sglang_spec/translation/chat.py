"""Rewrites a prompt from one chat template into another, by exchanging what stands between turns.

It needs no template at hand, and works on an excerpt. What it does not know, such as a tool's
turn, stays as the target spelled it.
"""

from msgspec.structs import replace

from sglang_spec.protocol.messages import TokenizerData


def with_plain_turns(data: TokenizerData) -> TokenizerData:
    """A model that has no template reads a conversation as questions and answers."""
    if data.to_assistant:
        return data
    question = b"\n\nQuestion:\n"
    return replace(
        data,
        user=data.start + question.lstrip(),
        system=data.start,
        after_system=question,
        to_assistant=b"\n\nAnswer:\n",
        to_user=question,
    )


def rewrite(text: bytes, theirs: TokenizerData, ours: TokenizerData) -> bytes:
    if not (theirs.to_assistant and theirs.to_user and theirs.after_system):
        return ours.start + text.removeprefix(theirs.start)
    instructions, has_end, body = text.removeprefix(theirs.system).partition(theirs.after_system)
    if has_end and text.startswith(theirs.system) and theirs.system != theirs.user:
        head = ours.system + instructions + ours.after_system if instructions else ours.user
    elif theirs.user and text.startswith(theirs.user):
        head, body = ours.user, text.removeprefix(theirs.user)
    else:
        head, body = ours.start, text.removeprefix(theirs.start)
    turns = (part.replace(theirs.to_user, ours.to_user) for part in body.split(theirs.to_assistant))
    return head + ours.to_assistant.join(turns)

"""A host that plans a step while the device has yet to begin the last one."""

import torch

from sglang_spec.srt.step import plans

CYCLES = 10**9  # about half a second


def test_a_queued_step_keeps_its_plan_and_planning_does_not_wait(device):
    import flashinfer

    workspace = torch.empty(2**27, dtype=torch.uint8, device=device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, backend="fa2")
    slots, ones = torch.ones(2, 8000, dtype=torch.int32, device=device)
    plans.unpin(wrapper)

    def planned(*ends):
        on_host = torch.tensor([0, *ends], dtype=torch.int32)
        paging = on_host.to(device, non_blocking=True), slots, ones[: len(ends)], 4, 2, 128, 1
        flashinfer.fast_decode_plan(wrapper, *paging, global_override_indptr_cpu=on_host)
        return wrapper._int_workspace_buffer[:64].clone()

    ends = torch.tensor([0, 1, 2], dtype=torch.int32)
    wrapper.plan(ends, slots[:2], ones[:2], 4, 2, 128, 1, q_data_type=torch.bfloat16)
    expected = planned(7000, 7005).tolist()
    torch.cuda._sleep(CYCLES)
    (woke := torch.cuda.Event()).record()
    first, second = planned(7000, 7005), planned(5, 7005)
    assert not woke.query()
    assert first.tolist() == expected != second.tolist()

"""Requests with a LoRA adapter, which the base model's drafter may suit less well."""

import dataclasses
from unittest import mock

from policy.simulated import play, scenario

from sglang_spec.policy.simulation.target import Target
from sglang_spec.policy.target.calibration import Calibrator
from sglang_spec.policy.target.requests import RequestTable


def calibrated_cells(**changes):
    admit, observe = RequestTable.admit, Calibrator.observe
    with (
        mock.patch.object(Calibrator, "observe", autospec=True, side_effect=observe) as seen,
        mock.patch.object(
            RequestTable,
            "admit",
            lambda table, req: admit(table, dataclasses.replace(req, **changes)),
        ),
    ):
        play(Target(scenario()), 20)
    return {cell for call in seen.call_args_list for cell in call.args[2].tolist()}


def test_their_drafts_are_calibrated_apart():
    base, adapted = calibrated_cells(), calibrated_cells(has_adapter=True)
    assert len(base) == len(adapted) > 5
    assert base.isdisjoint(adapted)

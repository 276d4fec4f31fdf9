"""Asks the real planner what an H100 would launch. Nothing is compiled or run."""

import json

import torch
from torch.utils._pytree import tree_map_only

import normfuse
from normfuse.launch.devices import IMAGINED_H100
from normfuse.launch.start import recording
from normfuse.ops.dispatch.pretending import RunningOn
from normfuse.planning import tuned
from tests.support import harness


def laid_out_like(tensor, device):
    """Returns an empty tensor with the same strides and misalignment."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = torch.empty(size, dtype=tensor.dtype, device=device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def planned_launches(op, arguments, training=False):
    def without_data(tensor):
        empty = laid_out_like(tensor, "meta")
        return empty.requires_grad_(training and tensor.is_floating_point())

    arguments = tree_map_only(torch.Tensor, without_data, arguments)
    with recording(dry=True) as launches, RunningOn(IMAGINED_H100):
        outputs = [out for out in harness.tensors_in(op(**arguments)) if out.requires_grad]
        if training:
            torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
    return launches


def planned_specs(op, arguments, training=False):
    return [kernel.spec for kernel, _ in planned_launches(op, arguments, training)]


def forced_plan(answer, is_meant, run):
    """Returns `run()`, with `answer` for each problem that `is_meant`, as `tune` would try it."""
    with tuned.experimenting() as experiment, torch.autograd.set_multithreading_enabled(False):
        while True:
            result = run()
            asked = [q for q in experiment.options if is_meant(json.loads(q.problem))]
            if set(asked) == set(experiment.answers):
                return result
            experiment.answers.update(dict.fromkeys(asked, answer))


def linear_norm_spec(k, width, config, extras=(), **options):
    arguments = harness.linear_norm_inputs("meta", 256, k, width, extras=extras)
    (spec,) = planned_specs(normfuse.linear_norm, arguments | options | {"config": config})
    return spec


def norm_linear_spec(k, width, config, dtype, **options):
    arguments = harness.norm_linear_inputs("meta", 256, k, width, dtype)
    return planned_specs(normfuse.norm_linear, arguments | options | {"config": config})[-1]

"""What users stored with the first release still loads, and gives the same results."""

import json
import pickle
import re
import shutil

import pytest
import torch

import normfuse
from normfuse.extend.code_digest import CodeDigest
from normfuse.launch.devices import IMAGINED_H100
from normfuse.ops.steps import routing
from normfuse.planning.problem import Problem
from tests.support import first_release
from tests.support.first_release import FOLDER, PYTHON, EveryOp, output_and_gradient
from tests.support.planning import planned_specs

RESULTS = torch.load(FOLDER / "results.pt")
# A key digests bytecode, so each Python version has its own.
has_keys = pytest.mark.skipif(
    not (FOLDER / f"digests.{PYTHON}.json").exists(), reason=f"no keys were stored for {PYTHON}"
)


def assert_results(model, name):
    torch.testing.assert_close(output_and_gradient(model, RESULTS["x"]), RESULTS[name])


def test_a_pickled_module():
    assert_results(torch.load(FOLDER / "module.pt", weights_only=False), "own")


def test_a_state_dict():
    model = EveryOp(with_own_code=False)
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert_results(model, "plain")


def test_pickled_configs():
    config = normfuse.GemmConfig(64, 32, 1, 6)
    expected = config, normfuse.AttentionConfig(2), normfuse.Explanation("fused", "tuned", config)
    assert pickle.loads((FOLDER / "configs.pickle").read_bytes()) == expected


def test_an_exported_program():
    assert_results(torch.export.load(FOLDER / "plain.pt2").module(), "plain")


@has_keys
def test_an_exported_program_that_names_a_user_s_fusion_and_activation():
    EveryOp(with_own_code=True)(RESULTS["x"])  # A process must have met them.
    assert_results(torch.export.load(FOLDER / f"own_code.{PYTHON}.pt2").module(), "own")


@has_keys
def test_every_public_name_adds_to_a_key_what_it_did():
    stored = json.loads((FOLDER / f"digests.{PYTHON}.json").read_text())
    objects = first_release.public_objects()
    assert {name: CodeDigest(objects[name]).of_code for name in stored} == stored


def test_the_schemas_have_only_gained_arguments_with_defaults():
    now = first_release.schemas()
    for name, schema in json.loads((FOLDER / "schemas.json").read_text()).items():
        arguments, returns = schema.split(") -> ")
        added = r"(, [^,=]+=[^,]+)*"
        assert re.fullmatch(rf"{re.escape(arguments)}{added}\) -> {re.escape(returns)}", now[name])


def test_tuning_files(cache_folder):
    shutil.copytree(FOLDER / "tuned", cache_folder / "tuned")

    def plan(*sizes, **options):
        return routing.plan_gemm(IMAGINED_H100, torch.bfloat16, Problem(*sizes, **options))

    config = normfuse.GemmConfig(64, 32, 1, 6)
    assert plan(8192, 64, (192,), True) == normfuse.Explanation("fused", "tuned", config)
    split = plan(8192, 512, (256, 64), scan="layer", activated=True, folds=True)
    assert split == normfuse.Explanation("split", "tuned")
    q = torch.ones(1, 8, 4, 32, dtype=torch.bfloat16)
    (spec,) = planned_specs(normfuse.gdpa, {"q": q, "k": q, "v": q})
    assert spec.cta_heads == 3

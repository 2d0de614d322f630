"""Draft heads against what their makers' code computed, and the drafts that are refused."""

import json

import pytest
import torch

from shard.checkpoint import download_weights, open_checkpoint
from shard.errors import CheckpointError, SettingsError
from shard.kernels.reference import TorchBackend
from shard.models import open_draft
from tests.models.harness import gpu_backend
from tests.models.test_ranks import on_ranks
from tests.models.toys import make_toy
from tests.support import heads
from tests.support.checkpoints import CHECKPOINTS
from tests.support.heads import guess, load, write_head

META = TorchBackend("meta", torch.float32)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    heads.write_target(folder)
    return open_checkpoint(folder)


@pytest.mark.parametrize("kind", heads.recorded())
def test_a_head_computes_what_its_makers_code_does(target, tmp_path, kind):
    guesses, logits = guess(load(target, write_head(tmp_path, kind)))
    expected = heads.recorded()[kind]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=0)
    assert guesses == expected["guesses"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.03), (torch.bfloat16, 0.25)])
@pytest.mark.parametrize("kind", heads.recorded())
def test_and_so_it_does_on_a_gpu(target, tmp_path, kind, dtype, tolerance):
    """Later guesses follow from the first, which rounding may change."""
    model = load(target, write_head(tmp_path, kind), gpu_backend(dtype))
    expected = torch.tensor(heads.recorded()[kind]["logits"])
    torch.testing.assert_close(guess(model)[1][0], expected[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["eagle3-speculators", "dflash"])
def test_a_head_is_split_over_ranks(target, tmp_path, kind):
    def work(plain):
        return guess(load(open_checkpoint(target.folder), tmp_path, group=plain.group))[1]

    write_head(tmp_path, kind)
    expected = torch.tensor(heads.recorded()[kind]["logits"])
    for logits in on_ranks(2, target.folder, work):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_is_quantized_at_load(target, tmp_path, kind):
    model = load(target, write_head(tmp_path, kind), quantize="int8")
    assert not any(torch.is_tensor(each.weights[0]) for each in model.draft.projections)
    expected = torch.tensor(heads.recorded()[kind]["logits"])
    torch.testing.assert_close(guess(model)[1][0], expected[0], atol=0.1, rtol=0)


def test_layers_in_an_eagle_config_section_are_counted_by_their_outputs(target, tmp_path):
    section = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4], "use_aux_hidden_state": True}
    folder = write_head(tmp_path, "eagle3", eagle_config=section)
    assert open_draft(str(folder), target).head.taps == (2, 4, 5)


def test_a_head_has_the_positions_of_its_target(target, tmp_path):
    assert load(target, write_head(tmp_path, "eagle3"), META).draft.spec.max_positions == 512


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("eagle3", {"hidden_size": 128}, "a hidden size of 128, and this one has 64"),
        ("eagle3", {"vocab_size": 512}, "a vocabulary of 512, and this one has 480"),
        ("eagle3", {"num_hidden_layers": 2}, "must have one"),
        ("eagle3", {"remove": ["d2t"]}, "missing the tensor d2t"),
        ("eagle3", {"remove": ["draft_vocab_size"]}, "not EAGLE-3 or DFlash"),
        ("eagle3", {"draft_vocab_size": "many"}, "draft_vocab_size in .*config.json is 'many'"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 4]}, r"fc.weight .* \[64, 128\]"),
        ("eagle3-speculators", {"speculators_model_type": "mlp"}, "of the kind 'mlp'"),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, "has 8 layers"),
        ("dflash", {"num_target_layers": 36}, "36 layers, and this one has 8"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "of the kind 'dflash2'"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 3, 5]}}, "mask_token_id, None"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(target, tmp_path, kind, changes, reason):
    with pytest.raises(CheckpointError, match=f"^--draft {tmp_path} cannot be used. .*{reason}"):
        load(target, write_head(tmp_path, kind, **changes), META)


def test_a_model_with_another_tokenizer_is_refused(target, tmp_path):
    heads.add_tokenizer(make_toy(tmp_path).folder)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(CheckpointError, match=r"its token \d+ is 'b', and this model's is 'a'"):
        open_draft(str(tmp_path), target)


def test_a_hybrid_is_refused_as_a_draft(target):
    with pytest.raises(CheckpointError, match="recurrent layers"):
        open_draft(str(CHECKPOINTS / "hybrids/qwen3.5-bf16"), target)


def test_a_refusal_names_the_drafts_own_flag(target):
    with pytest.raises(SettingsError, match="--draft-quantize int8 contradicts"):
        open_draft(str(CHECKPOINTS / "awq-gemm"), target, quantize="int8")


@pytest.mark.parametrize("kind", heads.recorded())
def test_a_head_can_be_fetched_but_not_served_by_itself(tmp_path, kind):
    with pytest.raises(CheckpointError, match="is a draft head: give it to its model as --draft"):
        open_checkpoint(write_head(tmp_path, kind))
    assert download_weights(tmp_path) == tmp_path

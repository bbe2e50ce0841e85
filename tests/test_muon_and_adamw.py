"""Which parameters `muon_and_adamw` gives to which member."""

import pytest
import torch
from support import assert_near, give_gradients, params_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import weight_norm

import torchgd
from torchgd import muon_and_adamw


def module(**parts):
    holder = nn.Module()
    for name, part in parts.items():
        setattr(holder, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)
    return holder


def linear():
    return nn.Linear(4, 4)


def muons(model, **arguments):
    """The kind of each of Muon's parameters. AdamW must have all the others."""
    optimizer = muon_and_adamw(model, **arguments)
    rows = torchgd.explain(optimizer)
    assert sorted(row.name for row in rows) == sorted(dict(model.named_parameters()))
    groups = [group for group in optimizer.param_groups if "kind" in group]
    kinds = {name: group["kind"] for group in groups for name in group["param_names"]}
    assert {row.name for row in rows if row.member == "Muon"} == kinds.keys()
    return kinds


def test_a_vision_transformer_with_experts():
    block = module(
        attention=nn.MultiheadAttention(4, 2, add_bias_kv=True),
        relative_position_bias_table=(9, 2),
        norm=nn.LayerNorm((3, 4)),
        mix=nn.Conv2d(4, 4, 3),
        experts=module(up=(2, 4, 8), up_bias=(2, 8)),
    )
    model = module(
        patches=nn.Conv2d(3, 4, 2, stride=2),
        cls_token=(1, 1, 4),
        pos_embed=(1, 3, 4),
        positional_embedding=(3, 4),
        queries=(3, 4),
        head=linear(),
        blocks=nn.ModuleList([block]),
    )
    assert muons(model) == {
        "blocks.0.attention.in_proj_weight": "matrix",
        "blocks.0.attention.out_proj.weight": "matrix",
        "blocks.0.mix.weight": "filter",
        "blocks.0.experts.up": "experts",
    }


def test_the_last_layer_is_the_head_unless_it_is_in_a_block():
    assert list(muons(nn.Sequential(linear(), linear()))) == ["0.weight"]
    assert list(muons(nn.ModuleList([linear(), linear()]))) == ["0.weight"]
    assert list(muons(nn.ModuleList([module(down=linear())]))) == ["0.down.weight"]


def test_a_matrix_tied_to_an_embedding_is_adamws():
    model = module(tied=linear(), a=linear(), b=linear(), table=nn.Embedding(4, 4), out=linear())
    model.tied.weight, model.b.weight = model.table.weight, model.a.weight
    assert list(muons(model)) == ["a.weight"]


def test_wrapped_layers():
    model = nn.Sequential(
        weight_norm(nn.Conv1d(4, 4, 3)),
        checkpoint_wrapper(nn.Conv1d(4, 4, 3)),
        checkpoint_wrapper(nn.Embedding(4, 4)),
        weight_norm(linear()),
    )
    assert list(muons(model).values()) == ["filter", "filter"]


def test_adapters_on_a_frozen_model():
    def adapted():
        low_rank = {name: nn.ModuleDict({"default": linear()}) for name in ("lora_A", "lora_B")}
        return module(base_layer=linear().requires_grad_(False), **low_rank)

    model = module(bare=module(lora_A=(2, 4), lora_embedding_A=(2, 4)), q=adapted(), out=adapted())
    assert list(muons(model)) == [
        *("bare.lora_A", "q.base_layer.weight"),
        *("q.lora_A.default.weight", "q.lora_B.default.weight"),
    ]


def test_a_frozen_parameter_rests_until_it_thaws():
    model = nn.Sequential(linear().requires_grad_(False), linear())
    optimizer, before = muon_and_adamw(model), model[0].weight.clone()
    for is_frozen in True, False:
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        assert torch.equal(model[0].weight, before) == is_frozen
        assert (model[0].weight in optimizer.state) != is_frozen
        model.requires_grad_()


@pytest.mark.ecosystem
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "GPT2Model", "GPT2ForSequenceClassification"])
def test_gpt2(name, tied):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = getattr(transformers, name)(transformers.GPT2Config(**sizes, tie_word_embeddings=tied))
    assert [name.split("h.0.")[-1] for name in muons(module(wrapped=model))] == [
        f"{layer}.weight" for layer in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    ]


def test_the_user_has_the_last_word():
    model = module(a=linear(), ab=linear(), c=linear(), out=linear())
    for choice in "a", "a.weight", ["a.w*"], model.a, model.a.weight, model.a.parameters():
        assert list(muons(model, to_adamw=choice)) == ["ab.weight", "c.weight"]
    assert list(muons(model, to_adamw="a*", to_muon="out")) == ["c.weight", "out.weight"]


def test_a_member_with_nothing_to_do_is_left_out():
    assert [type(member) for member in muon_and_adamw(linear()).members] == [torchgd.AdamW]


@pytest.mark.parametrize(
    ("arguments", "error", "match"),
    [
        ({"model": linear().parameters()}, TypeError, "the model itself"),
        ({"model": nn.Tanh()}, ValueError, "no parameters"),
        ({"model": nn.LazyLinear(2)}, ValueError, "weight has no shape yet"),
        ({"to_adamw": "typo"}, ValueError, "'typo' in to_adamw matches no parameter"),
        ({"to_adamw": [linear()]}, ValueError, "a Linear in to_adamw matches no"),
        ({"to_adamw": [3]}, TypeError, "not int"),
        ({"to_muon": "0.bias"}, ValueError, "2 or more dimensions"),
        ({"to_muon": "0", "to_adamw": "0.weight"}, ValueError, "0.weight is named by both"),
        ({"muon": 0.02}, TypeError, "muon must be a dict"),
        ({"adamw": {"max_grad_norm": 1}}, ValueError, "of its own"),
        ({"lr": 0.1}, TypeError, "'lr'"),
    ],
)
def test_bad_arguments(arguments, error, match):
    with pytest.raises(error, match=match):
        muon_and_adamw(**{"model": nn.Sequential(linear(), linear())} | arguments)


def test_the_pair_steps_as_its_members_do_and_skips_as_one(backend):
    def make(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 4, 3), linear(), linear()).to(backend.device)
        arguments = {"muon": {"lr": 0.02}, "adamw": {"lr": 0.01}}
        return backend.make(muon_and_adamw, model, **arguments, **options)

    ours, expected = make(max_grad_norm=1.0, skip_nonfinite=True), make()
    give_gradients(ours)
    for p, q in zip(params_of(ours), params_of(expected), strict=True):
        q.grad = p.grad.clone()
    nn.utils.clip_grad_norm_(params_of(expected), 1.0)
    ours.step()
    expected.step()
    params_of(ours)[-1].grad[0] = torch.nan
    ours.step()
    assert ours.step_skipped
    for p, q in zip(params_of(ours), params_of(expected), strict=True):
        assert_near(p, q)
    assert [group["lr"] for group in ours.param_groups] == [0.02, 0.02, 0.01]
    backend.assert_serves(ours)

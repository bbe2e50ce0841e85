"""Combined in Lightning and Trainer, under FSDP2, and in distributed checkpoints."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import Ranks, on_both_ranks
from support import assert_identical, assert_near, params_of, snapshot
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.utils.data import DataLoader

import torchgd

pytestmark = pytest.mark.ecosystem


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pair = Ranks(tmp_path_factory)
    yield pair
    pair.stop()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))


def make(model, **options):
    return torchgd.muon_and_adamw(model, muon={"lr": 0.02}, **options)


def assert_same_weights(actual, expected):
    for p, q in zip(params_of(actual), params_of(expected), strict=True):
        assert_near(p, q)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_clips_cycles_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")
    data = DataLoader(torch.randn(16, 6), batch_size=8)

    class Regression(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.network, self.options = network(), options

        def training_step(self, x):
            return (self.network(x) - 3).square().mean()

        def configure_optimizers(self):
            optimizer = make(self, **self.options)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def fit(epochs, resume=None, clip=None, **options):
        quiet = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
        settings = dict.fromkeys(quiet, False) | {"gradient_clip_val": clip}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **settings)
        trainer.fit(Regression(options), data, ckpt_path=resume, weights_only=True)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return trainer.lightning_module.optimizers()

    fit(1, max_grad_norm=0.1)
    resumed = fit(2, tmp_path / "last.ckpt", max_grad_norm=0.1)
    assert_identical(snapshot(resumed), snapshot(fit(2, max_grad_norm=0.1)))
    assert resumed.grad_norm > 0.1
    assert_same_weights(resumed, fit(2, clip=0.1))


def test_trainer_clips_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (16, 8))]

    def train(resume=None):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=4,
            max_grad_norm=0,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        optimizer = make(model, max_grad_norm=0.1, skip_nonfinite=True)
        transformers.Trainer(
            model, arguments, train_dataset=texts, optimizers=(optimizer, None)
        ).train(resume)
        return optimizer

    unbroken = train()
    assert_identical(snapshot(train(str(tmp_path / "checkpoint-2"))), snapshot(unbroken))
    assert unbroken.grad_norm > 0.1
    assert [group["lr"] for group in unbroken.param_groups] == [0, 0]


class Run:
    def __init__(self, sharded):
        self.model = network()
        if sharded:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        self.optimizer = make(self.model, max_grad_norm=0.1, skip_nonfinite=True)

    def backward(self, batch):
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(batch))
        self.optimizer.zero_grad()
        (self.model(x) - 3).square().mean().backward()

    def train(self, *batches):
        for batch in batches:
            self.backward(batch)
            self.optimizer.step()
        return self

    def weights(self):
        params = (p.detach().clone() for p in self.model.parameters())
        return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in params]


@on_both_ranks
def test_fsdp2_has_one_norm_and_one_verdict():
    sharded, alone = Run(True).train(0, 1), Run(False).train(0, 1)
    for p, q in zip(before := sharded.weights(), alone.weights(), strict=True):
        assert_near(p, q)
    assert_near(sharded.optimizer.grad_norm.float(), alone.optimizer.grad_norm.float())

    sharded.backward(2)
    if torch.distributed.get_rank() == 1:
        sharded.model[0].bias.grad.to_local().fill_(torch.nan)
    sharded.optimizer.step()
    assert sharded.optimizer.step_skipped
    torch.testing.assert_close(sharded.weights(), before, rtol=0, atol=0)


@pytest.mark.parametrize("flatten", [False, True])
@on_both_ranks
def test_a_distributed_checkpoint_resumes_exactly(tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(run):
        weights, state = get_state_dict(run.model, run.optimizer, options=options)
        return {"model_state_dict": weights, "optim_state_dict": state}

    unbroken, resumed = Run(True).train(0, 1), Run(True)
    dcp.save(state_of(unbroken), checkpoint_id=tmp_path)
    dcp.load(loaded := state_of(resumed), checkpoint_id=tmp_path)
    set_state_dict(resumed.model, resumed.optimizer, **loaded, options=options)
    torch.testing.assert_close(
        resumed.train(2, 3).weights(), unbroken.train(2, 3).weights(), rtol=0, atol=0
    )

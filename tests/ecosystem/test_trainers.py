"""Lightning, Hugging Face's Trainer and accelerate, each beside the same run with torch.optim."""

from functools import partial

import pytest
import torch
from support import Backend, assert_identical, assert_near, params_of, snapshot
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchgd

pytestmark = pytest.mark.ecosystem

NUMBA = Backend("numba", "cpu")
ORACLE = partial(torch.optim.AdamW, foreach=False)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))


def batches():
    x = torch.randn(32, 6, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, 3 * x[:, :2]), batch_size=8)


def assert_agree(actual, expected):
    for p, q in zip(params_of(actual), params_of(expected), strict=True):
        assert_near(p, q, "parameter")
        assert actual.state[p].keys() == expected.state[q].keys()
        for key, value in expected.state[q].items():
            assert_near(actual.state[p][key], value, key)


@pytest.mark.filterwarnings("ignore:::lightning")
class TestLightning:
    @pytest.fixture
    def fit(self, tmp_path):
        """Train up to some epoch under OneCycleLR, leave a checkpoint, and give the optimizer."""
        lightning = pytest.importorskip("lightning")

        class Regression(lightning.LightningModule):
            def __init__(self, make):
                super().__init__()
                self.network, self.make = network(), make

            def training_step(self, batch):
                return nn.functional.mse_loss(self.network(batch[0]).float(), batch[1].float())

            def configure_optimizers(self):
                optimizer = self.make(self.parameters())
                schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)
                return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def fit(make, epochs=2, resume=False, **options):
            quiet = (
                "logger",
                "enable_checkpointing",
                "enable_progress_bar",
                "enable_model_summary",
            )
            options |= dict.fromkeys(quiet, False)
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **options)
            path = tmp_path / "last.ckpt"
            trainer.fit(
                Regression(make), batches(), ckpt_path=path if resume else None, weights_only=True
            )
            trainer.save_checkpoint(path)
            return trainer.lightning_module.optimizers()

        return fit

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
            {"gradient_clip_val": 0.1, "precision": "bf16-mixed"},
        ],
        ids=["plain", "accumulated", "autocast"],
    )
    def test_fit_follows_torch(self, fit, options):
        ours = fit(torchgd.AdamW, **options)
        assert_agree(ours, fit(ORACLE, **options))
        NUMBA.assert_serves(ours)

    def test_max_grad_norm_stands_in_for_gradient_clip_val(self, fit):
        ours = fit(partial(torchgd.AdamW, max_grad_norm=0.1))
        assert_agree(ours, fit(ORACLE, gradient_clip_val=0.1))
        assert ours.grad_norm > 0.1
        NUMBA.assert_serves(ours)

    @pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
    def test_a_resumed_run_is_identical(self, fit, precision):
        make = partial(torchgd.AdamW, master_weights=True, state_dtype=torch.float32)
        fit = partial(fit, make, gradient_clip_val=0.1, precision=precision)
        fit(epochs=1)
        resumed = fit(resume=True)
        assert_identical(snapshot(resumed), snapshot(fit()))
        NUMBA.assert_serves(resumed)

    def test_a_run_changes_optimizer_at_each_resume(self, fit):
        fit(ORACLE, epochs=1)
        NUMBA.assert_serves(fit(torchgd.AdamW, epochs=2, resume=True))
        assert_agree(fit(ORACLE, epochs=3, resume=True), fit(ORACLE, epochs=3))


class TestHuggingFace:
    @pytest.fixture
    def train(self, tmp_path):
        """Train a tiny Llama for six steps, or resume at the third, and give the optimizer."""
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16}
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True
        )
        texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (24, 8))]

        def train(cls, resume=False, dtype=torch.float32, trainer_clips=0.1, **options):
            torch.manual_seed(0)
            arguments = transformers.TrainingArguments(
                str(tmp_path),
                max_steps=6,
                save_steps=3,
                per_device_train_batch_size=4,
                weight_decay=0.1,
                max_grad_norm=trainer_clips,
                use_cpu=True,
                disable_tqdm=True,
                report_to="none",
            )
            trainer = transformers.Trainer(
                transformers.LlamaForCausalLM(config).to(dtype),
                arguments,
                train_dataset=texts,
                optimizer_cls_and_kwargs=(cls, {"lr": 1e-3, **options}),
            )
            trainer.train(str(tmp_path / "checkpoint-3") if resume else None)
            return trainer.optimizer

        return train

    def test_training_follows_torch(self, train):
        oracle = train(torch.optim.AdamW, foreach=False)
        for options in {}, {"trainer_clips": 0, "max_grad_norm": 0.1}:
            ours = train(torchgd.AdamW, **options)
            assert_agree(ours, oracle)
            NUMBA.assert_serves(ours)

    @pytest.mark.parametrize(
        "options",
        [{}, {"dtype": torch.bfloat16, "master_weights": True, "state_dtype": torch.float32}],
        ids=["fp32", "bf16"],
    )
    def test_a_resumed_run_is_identical(self, train, options):
        unbroken = train(torchgd.AdamW, **options)
        resumed = train(torchgd.AdamW, resume=True, **options)
        assert_identical(snapshot(resumed), snapshot(unbroken))
        NUMBA.assert_serves(resumed)

    def test_torchs_run_is_resumed(self, train):
        oracle = train(torch.optim.AdamW, foreach=False)
        ours = train(torchgd.AdamW, resume=True)
        assert_agree(ours, oracle)
        NUMBA.assert_serves(ours)


class TestAccelerate:
    @pytest.fixture
    def accelerator(self):
        accelerate = pytest.importorskip("accelerate")
        yield partial(accelerate.Accelerator, cpu=True)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)

    @staticmethod
    def prepare(accelerator, make):
        model = network()
        return accelerator.prepare(model, make(model.parameters(), lr=0.01))

    @staticmethod
    def epoch(accelerator, model, optimizer, overflow_at=None):
        """Take clipped steps, and say which were skipped."""
        skipped = []
        for batch, (x, y) in enumerate(batches()):
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss * (torch.inf if batch == overflow_at else 1))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
            skipped.append(optimizer.step_was_skipped)
        return skipped

    def test_accumulation_and_a_resume_follow_torch(self, accelerator, tmp_path):
        first, second, theirs = (accelerator(gradient_accumulation_steps=2) for _ in range(3))
        self.epoch(first, *self.prepare(first, torchgd.AdamW))
        first.save_state(tmp_path)
        model, ours = self.prepare(second, torchgd.AdamW)
        second.load_state(tmp_path)
        self.epoch(second, model, ours)

        model, oracle = self.prepare(theirs, ORACLE)
        for _ in range(2):
            self.epoch(theirs, model, oracle)
        assert_agree(ours, oracle)
        NUMBA.assert_serves(ours)

    def test_a_step_that_the_scaler_skips_is_seen(self, accelerator):
        optimizers = []
        for make in torchgd.AdamW, ORACLE:
            scaled = accelerator()
            # What mixed_precision="fp16" sets up, which accelerate does only on a GPU.
            scaled.scaler = torch.amp.GradScaler("cpu")
            model, optimizer = self.prepare(scaled, make)
            assert self.epoch(scaled, model, optimizer, 1) == [False, True, False, False]
            optimizers.append(optimizer)
        assert_agree(*optimizers)
        NUMBA.assert_serves(optimizers[0])

"""Lightning's Trainer."""

import pytest

from tests.frameworks.helpers import counts, loop_of, needs, plainly, steps_foreseen
from tests.running import PREAMBLE, record

pytestmark = pytest.mark.slow
installed = needs("lightning")

MODULE = (
    PREAMBLE
    + """
import lightning as L
import truestep
from torch.utils.data import IterableDataset
losses, pause = [], 0
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch, index):
        time.sleep(pause)  # slow
        loss = nn.functional.mse_loss(self.model(batch[0]), batch[1])
        losses.append(loss.item())
        self.log("loss", loss, prog_bar=True)
        return loss
    def validation_step(self, batch, index, dataloader_idx=0):
        self.model(batch[0])
    def configure_optimizers(self):
        return optimizer
class Stream(IterableDataset):
    def __iter__(self):
        return iter([(torch.randn(8), torch.randn(1)) for _ in range(10)])
class Batches:
    def __iter__(self): return iter([(x, y)] * 10)
def trainer(**options):
    quiet = dict(logger=False, enable_checkpointing=False, enable_model_summary=False, accelerator="cpu")
    return L.Trainer(**{"max_epochs": 3, "enable_progress_bar": False, **quiet, **options})
def loader(count): return DataLoader(table(count))
"""
)

# Each call, and the steps of training and validation. The sanity check adds two.
FITS = {
    "no validation": ("trainer().fit(Task(), loader(10))", 30, 0),
    "validation of the same size": ("trainer().fit(Task(), loader(10), loader(10))", 30, 32),
    "gradient accumulation": (
        "trainer(accumulate_grad_batches=4).fit(Task(), loader(10), loader(4))",
        30,
        14,
    ),
    "mid-epoch": ("trainer(val_check_interval=4).fit(Task(), loader(10), loader(3))", 30, 20),
    "limits": (
        "trainer(limit_train_batches=7, limit_val_batches=3).fit(Task(), loader(10), loader(9))",
        21,
        11,
    ),
    "max_steps": ("trainer(max_steps=13).fit(Task(), loader(10))", 13, 0),
    "a stream that is read ahead": (
        "trainer().fit(Task(), DataLoader(Stream()), DataLoader(Stream()))",
        30,
        32,
    ),
    "two validation loaders": ("trainer().fit(Task(), loader(10), [loader(3), loader(4)])", 30, 25),
    "reloading": ("trainer(reload_dataloaders_every_n_epochs=1).fit(Task(), loader(10))", 30, 0),
    "many steps": ("trainer(max_epochs=2).fit(Task(), loader(150))", 300, 0),
    "batches with no loader": ("trainer().fit(Task(), Batches())", 30, 0),
    "Loader": ("trainer().fit(Task(), truestep.Loader(table(40), batch_size=4), loader(4))", 30, 14),
}


@pytest.mark.parametrize("name", FITS)
def test_steps_are_those_of_the_progress_bar(tmp_path, name):
    fit, train, validation = FITS[name]
    run = record(tmp_path, f"{fit}  # fit\n", MODULE)
    assert counts(run) == [("eval", validation)] * bool(validation) + [("train", train)]
    assert {loop.where for loop in run.report.loops} == {run.script.where("fit")}


TWO_OPTIMIZERS = """
class Rivals(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
    def training_step(self, batch, index):
        for each in self.optimizers():
            self.manual_backward(self.model(batch[0]).sum())
            each.step()
    def configure_optimizers(self):
        return [torch.optim.SGD(model.parameters(), 0.0) for _ in range(2)]
"""


@pytest.mark.parametrize(
    ("task", "options", "steps"),
    [("Task", "", 5000), ("Rivals", "", 5000), ("Rivals", "max_steps=3000", 1500)],
)
def test_the_length_of_the_run_is_foreseen(tmp_path, task, options, steps):
    fit = f"trainer(max_epochs=50, {options}).fit({task}(), loader(100))\n"
    assert steps_foreseen(tmp_path, fit, MODULE + TWO_OPTIMIZERS) == pytest.approx(steps)


def test_the_sanity_check_is_warm_up(tmp_path):
    run = record(tmp_path, "trainer(num_sanity_val_steps=4).fit(Task(), loader(3), loader(4))\n", MODULE)
    assert loop_of(run, "eval").steps <= 12


def test_with_accumulation_the_window_holds_a_whole_cycle_after_the_first_update(tmp_path):
    run = record(tmp_path, "trainer(accumulate_grad_batches=6).fit(Task(), loader(24))\n", MODULE)
    loop = loop_of(run, "train")
    assert any(site.activity == "optimizer" and site.op == "aten::add_" for site in loop.sites)


@pytest.mark.retry("short activities are found by sampling")
def test_a_slow_line_is_found_and_the_losses_are_the_same(tmp_path):
    body = "pause = 0.02\ntrainer(enable_progress_bar=True).fit(Task(), loader(12), loader(3))\n"
    run = record(tmp_path, body, MODULE)
    loop = loop_of(run, "train")
    assert loop.sites[0].where == run.script.where("slow")
    assert {"optimizer", "progress bar", "logging"} <= {site.activity for site in loop.sites}
    assert run.variables["losses"] == plainly(run)["losses"]


@pytest.mark.parametrize("data", ["loader(10)", "DataLoader(Stream())"])
def test_each_step_holds_its_own_time_and_not_the_end_of_the_epoch(tmp_path, data):
    body = f"""
        pause = 0.015
        class Slow(L.Callback):
            def on_validation_end(self, *_): time.sleep(0.3)
            def on_train_epoch_end(self, *_): time.sleep(0.3)
        trainer(max_epochs=2, num_sanity_val_steps=0, callbacks=Slow()).fit(Task(), {data}, loader(3))
        """
    run = record(tmp_path, body, MODULE)
    series = loop_of(run, "train").series
    assert len(series.step_ms) == 20
    assert min(series.step_ms) >= 15
    assert series.timed[-1] and series.step_ms[-1] < 300
    assert loop_of(run, "eval").series.step_ms[-1] < 300


def test_removing_the_last_checkpoint_is_part_of_saving():
    from lightning.pytorch.callbacks import ModelCheckpoint

    from truestep.capture.stacks.libraries import activity_of

    assert activity_of(ModelCheckpoint._remove_checkpoint.__code__) == "saving checkpoints"

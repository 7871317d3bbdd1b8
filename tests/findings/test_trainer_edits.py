"""Edits to the options of Hugging Face's Trainer and of Lightning's."""

import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch

import truestep
from tests.frameworks.helpers import needs
from tests.running import record
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.loaders import one_word
from truestep.findings.fixes.trainers import (
    KEEPING,
    WORKERS,
    compile_for_lightning,
    set_lightning_options,
    set_training_arguments,
)
from truestep.findings.fixes.uploads import pin_and_release
from truestep.findings.model import Finding, Fix, edited
from truestep.findings.options import trainers
from truestep.source import Source
from truestep.trace.saved.recording import LoopRecord
from truestep.trace.timeline import Frame

installed = needs("transformers", "accelerate", "lightning")

IMPORTS = "import transformers as hf\nfrom transformers import HfArgumentParser, Trainer, TrainingArguments\n"
TRAIN = "\ntrainer = Trainer(model, args=given)\ntrainer.train()"
PARSED = (
    "parser = HfArgumentParser((Own, TrainingArguments))\nown, given = parser.parse_args_into_dataclasses()"
)
MORE = {WORKERS: "2", KEEPING: "True"}


def with_options(text, options, setting=set_training_arguments):
    """The text as edited, for a loop that its last line runs. None where the fix is a sketch."""
    lines = text.split("\n")
    record = LoopRecord(frame=Frame("train.py", len(lines), "<module>"), counted_by="loader")
    loop = LoopProfile(ledger=None, stacks=None, source=Source({"train.py": lines}), record=record)
    edits = setting(loop, "", options).edits
    return "\n".join(edited(lines, edits)) if edits else None


@pytest.mark.parametrize(
    ("made", "options", "expected"),
    [
        ("given = hf.Seq2SeqTrainingArguments('out')", {"bf16": "True"}, "Arguments('out', bf16=True)"),
        ("class Own(TrainingArguments): pass\ngiven = Own()", {"bf16": "True"}, "Own(bf16=True)"),
        ("given = TrainingArguments(**config)", {"bf16": "True"}, '(**{"bf16": True, **config})'),
        ("given = TrainingArguments(**config)", {WORKERS: "2"}, f'(**{{**config, "{WORKERS}": 2}})'),
        ("given = TrainingArguments(torch_compile=flags.compile)", {"torch_compile": "True"}, None),
        ("given = load()", {"optim": '"adamw_torch_fused"'}, None),
        ("given = TrainingArguments(a=1)\nother = TrainingArguments()", {"bf16": "True"}, "(a=1, bf16=True)"),
        (f"given = TrainingArguments({WORKERS}=count)", {KEEPING: "True"}, f"{KEEPING}=bool(count)"),
        (f"given = TrainingArguments({WORKERS}=2, {KEEPING}=True)", {WORKERS: "0", KEEPING: "False"}, "=0)"),
        ("given = TrainingArguments(bf16=flags.half)", {"bf16": "True"}, None),
        (PARSED, {"bf16": "True"}, "parser.set_defaults(bf16=True)\nown, given"),
        (PARSED, MORE, f"given.{KEEPING} = given.{WORKERS} > 0\ntrainer ="),
        ("given = load()", MORE, f"given.{WORKERS} = 2\n"),
        ("given = load()", {"bf16": "True"}, None),
    ],
)
def test_arguments_are_set_where_the_program_makes_them(made, options, expected):
    text = with_options(IMPORTS + made + TRAIN, options)
    assert expected in text if expected else text is None


def test_of_two_lightning_trainers_the_one_that_fits_is_changed():
    text = "import pytorch_lightning as pl\nfirst = pl.Trainer()\nsecond = pl.Trainer()\nfirst.fit(model)"
    changed = with_options(text, {"precision": '"16-mixed"'}, set_lightning_options)
    assert changed == text.replace("first = pl.Trainer()", 'first = pl.Trainer(precision="16-mixed")')


HUGGING_FACE = """
import os
from transformers import HfArgumentParser, Trainer, TrainingArguments
class Net(nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).square().mean()}
flags = ["--output_dir", os.path.dirname(__file__), "--max_steps", "12", "--save_strategy", "no"]
parser = HfArgumentParser(TrainingArguments)
parser.set_defaults(optim="adamw_torch", report_to="none", disable_tqdm=True)
(given,) = parser.parse_args_into_dataclasses(flags)
trainer = Trainer(Net(8, 8), given, train_dataset=[{"x": row} for row in torch.randn(96, 8)])
trainer.train()
"""
LIGHTNING = """
import lightning as L
class Net(L.LightningModule):
    def __init__(self): super().__init__(); self.net = model
    def training_step(self, batch, _): return self.net(batch[0]).square().mean()
    def configure_optimizers(self): return optimizer
trainer = L.Trainer(max_steps=12, barebones=True)
trainer.fit(Net(), DataLoader(table(96), 8))
"""


def trainer_with(recorded, fix):
    """After the edited script has run. The arguments leave their settings in the environment."""
    assert fix.edits
    import_module("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
    lines = edited(recorded.script.path.read_text("utf-8").split("\n"), fix.edits)
    variables = {"__file__": str(recorded.script.path)}
    # What a compiler would make of the model is not in question, and takes long.
    with mock.patch.dict(os.environ), mock.patch("torch.compile", partial(eagerly, torch.compile)):
        exec("\n".join(lines), variables)
    return variables["trainer"]


def eagerly(compile, model, **_):
    return compile(model, backend="eager")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_hugging_face_trainer_runs_with_each_edit(tmp_path):
    recorded = record(tmp_path, HUGGING_FACE)
    (loop,) = recorded.report.loops
    assert trainers.trainer_of(loop) == "transformers"
    assert loop.record.loaders[0].facts.reads is not None  # so workers may be tried
    with_worker = set_training_arguments(loop, "", {WORKERS: "1"})
    assert trainer_with(recorded, with_worker).get_train_dataloader().num_workers == 1
    unhindered = trainer_with(recorded, trainers._without_filter(loop).fix)
    assert unhindered.accelerator.non_blocking and not unhindered.args.logging_nan_inf_filter
    assert trainer_with(recorded, trainers._fused(loop)).optimizer.param_groups[0]["fused"]
    assert trainer_with(recorded, trainers._in_half(loop)).accelerator.mixed_precision == "bf16"
    assert trainer_with(recorded, trainers._in_tf32(loop)).args.tf32 is None  # without a GPU
    assert "non_blocking" in pin_and_release(loop, (), True).edits[0].code
    compiled = trainer_with(recorded, trainers._compiled(loop)).args
    assert compiled.torch_compile_backend and compiled.tf32 is False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_runs_with_each_edit(tmp_path, monkeypatch):
    recorded = record(tmp_path, LIGHTNING)
    (loop,) = recorded.report.loops
    assert trainers.trainer_of(loop) == "lightning"
    assert trainer_with(recorded, trainers._in_half_for_lightning(loop)).precision == "bf16-mixed"
    assert trainer_with(recorded, compile_for_lightning(loop)).lightning_module._compiler_ctx
    compiling = Finding("compile", loop.frame, "", Fix(""), kind="setting")
    monkeypatch.setattr(trainers, "settings", lambda *_: [compiling])
    exporting = Source({name: [*lines, "net.to_onnx(path)"] for name, lines in loop.source.lines.items()})
    assert [*trainers.trainer_options(loop, ())]
    assert not [*trainers.trainer_options(replace(loop, source=exporting), ())]
    assert type(trainer_with(recorded, one_word(loop)).train_dataloader) is truestep.Loader

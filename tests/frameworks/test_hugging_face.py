"""The Hugging Face Trainer and Accelerate."""

import pytest

from tests.frameworks.helpers import counts, loop_of, needs, plainly, steps_foreseen
from tests.running import PREAMBLE, record
from truestep.report.as_json import to_dict
from truestep.report.html import render_html
from truestep.report.terminal import render_text

pytestmark = pytest.mark.slow
installed = needs("transformers", "accelerate")

BERT = (
    PREAMBLE
    + """
import os
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
def bert(width=16, layers=1):
    sizes = dict(vocab_size=50, hidden_size=width, intermediate_size=width, max_position_embeddings=32)
    return BertForSequenceClassification(BertConfig(num_hidden_layers=layers, num_attention_heads=2, **sizes))
pause = 0
class Texts(Dataset):
    def __init__(self, count): self.tokens = torch.randint(50, (count, 32))
    def __len__(self): return len(self.tokens)
    def __getitem__(self, index):
        time.sleep(pause)  # slow
        return {"input_ids": self.tokens[index], "labels": index % 2}
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return (Texts(1)[0] for _ in range(24))
def trainer(model, data, **options):
    usual = dict(num_train_epochs=2, per_device_train_batch_size=2, per_device_eval_batch_size=2)
    usual |= dict(report_to=[], save_strategy="no", use_cpu=True, logging_steps=1)
    arguments = TrainingArguments(os.path.dirname(__file__), **{**usual, **options})
    return Trainer(model, arguments, train_dataset=data, eval_dataset=Texts(8))
"""
)

# Each set of options, and the steps of training and evaluation.
OPTIONS = {
    "plain": ("Texts(20)", 20, 0),
    "evaluation each epoch": ("Texts(8), eval_strategy='epoch'", 8, 8),
    "accumulation": ("Texts(20), gradient_accumulation_steps=4, eval_strategy='epoch'", 6, 8),
    "mid-epoch": ("Texts(24), gradient_accumulation_steps=2, eval_strategy='steps', eval_steps=4", 12, 12),
    "max_steps": ("Texts(20), max_steps=13", 13, 0),
    "a stream": ("Stream(), gradient_accumulation_steps=4, max_steps=7", 7, 0),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_trainers_steps_are_its_own_global_steps(tmp_path, name):
    options, train, evaluation = OPTIONS[name]
    run = record(tmp_path, f"done = trainer(bert(), {options}).train()\n", BERT)
    assert run.variables["done"].global_step == train
    assert counts(run) == [("eval", evaluation)] * bool(evaluation) + [("train", train)]


def test_the_length_of_the_run_is_foreseen(tmp_path):
    body = "trainer(bert(), Texts(200), num_train_epochs=50, gradient_accumulation_steps=2).train()\n"
    assert steps_foreseen(tmp_path, body, BERT) == pytest.approx(2500)


@pytest.mark.alone
@pytest.mark.retry("the gain of more workers rests on real times")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_dataset_line_is_found_and_the_losses_are_the_same(tmp_path, workers):
    body = f"""
        pause = 0.02
        training = trainer(bert(), Texts(32), gradient_accumulation_steps=2, dataloader_num_workers={workers})
        training.train()
        losses = [entry["loss"] for entry in training.state.log_history[:-1]]
        """
    run = record(tmp_path, body, BERT)
    loop = loop_of(run, "train")
    assert (loop.verdict, loop.sites[0].where) == ("input", run.script.where("slow"))
    assert run.variables["losses"] == plainly(run)["losses"]
    (more_workers,) = (finding for finding in run.report.findings if finding.id == "worker-count")
    assert more_workers.fix.edits and "dataloader_num_workers" in more_workers.fix.code


@pytest.mark.retry("modules are ranked by their real times")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_time_inside_the_trainer_is_named_by_module(tmp_path, checkpointing):
    body = f"""
        model = bert(64, layers=4)
        part = model.bert.encoder.layer[2].intermediate
        part.dense = nn.Sequential(nn.Linear(64, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 64))
        options = dict(per_device_train_batch_size=16, optim="sgd", gradient_checkpointing={checkpointing})
        trainer(model, Texts(96), **options).train()  # train
        """
    run = record(tmp_path, body, BERT)
    (loop,) = to_dict(run.report)["loops"]
    first = loop["sites"][0]
    path = "bert.encoder.layer.2.intermediate.dense.1"
    assert (first["where"], first["module"], first["op"]) == (None, path, "aten::linear")
    assert first["backward_ms"] > 0.4 * first["true_ms"]
    assert run.script.where("train") not in [site["where"] for site in loop["sites"]]
    activities = {site.get("activity") for site in loop["sites"]}
    assert {"optimizer", "gradient clipping", "logging", "fetching batches"} <= activities
    assert sum(site["true_ms"] for site in loop["sites"]) == pytest.approx(loop["step_ms"], rel=0.01)
    assert path in render_text(run.report)
    assert path in render_html(run.report)


ACCELERATE = """
    import accelerate, truestep
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    train, test = {loader}(table(4 * {steps}), batch_size=4, shuffle=True), DataLoader(table(5))
    model, optimizer, train, test = accelerator.prepare(model, optimizer, train, test)
    losses = []
    for epoch in range(2):
        for x, y in train:  # train
            with accelerator.accumulate(model):
                time.sleep({pause})  # slow
                loss = nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
        time.sleep(0.3)
        with torch.no_grad():
            for x, y in test:  # test
                model(x)
    """


@pytest.mark.parametrize("loader", ["DataLoader", "truestep.Loader"])
def test_accelerates_reading_ahead_moves_no_time_between_steps(tmp_path, loader):
    run = record(tmp_path, ACCELERATE.format(loader=loader, steps=10, pause=0.015))
    assert run.counts() == {run.script.where("train"): 20, run.script.where("test"): 10}
    loop = run.loop("train")
    assert min(loop.series.step_ms) >= 15
    assert loop.series.timed[-1] and loop.series.step_ms[-1] < 300
    assert loop.sites[0].where == run.script.where("slow")
    assert loop.fetch_ms > 0
    assert run.variables["losses"] == plainly(run)["losses"]


def test_many_short_steps_under_accelerate_are_all_counted(tmp_path):
    run = record(tmp_path, ACCELERATE.format(loader="DataLoader", steps=301, pause=0))
    assert counts(run) == [("eval", 10), ("train", 602)]


@pytest.mark.retry("modules get shares of a real step")
def test_a_line_that_calls_a_librarys_model_is_split_by_module(tmp_path):
    body = """
        model = bert(64, layers=2)
        for batch in DataLoader(Texts(80), batch_size=8):
            loss = model(**batch).loss  # forward
            loss.backward()
        """
    run = record(tmp_path, body, BERT)
    site = run.report.loops[0].sites[0]
    assert site.where == run.script.where("forward")
    modules = to_dict(run.report)["loops"][0]["sites"][0]["modules"]
    assert "bert.encoder.layer.1.attention.self" in [part["module"] for part in modules]
    assert 0.8 * site.true_ms < sum(part["ms"] for part in modules) <= 1.001 * site.true_ms

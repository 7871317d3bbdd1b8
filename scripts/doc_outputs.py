"""Remake the output that the manual shows, from real runs.

    python scripts/doc_outputs.py [NAME...]

A page marks each block with `<!-- output: NAME -->`. It needs the `test` extra, the null GPU, the traces in
../shared/traces and an idle machine.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
BLOCK = re.compile(r"(<!-- output: (\S+) -->\n```text\n).*?(?=```\n)", re.DOTALL)

TRAINER = """\
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

config = BertConfig(vocab_size=1000, hidden_size=128, num_hidden_layers=4, num_attention_heads=4)
rows = [{"input_ids": torch.randint(1000, (32,)), "labels": index % 2} for index in range(320)]
arguments = TrainingArguments("out", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True)
trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows)
trainer.train()
"""
RESNET = """\
import torch, torchvision

model = torchvision.models.resnet18()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
images, labels = torch.randn(4, 3, 128, 128), torch.randint(1000, (4,))
for step in range(30):
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def python(*arguments):
    """All that it prints, in order, as on a terminal of 100 columns."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "COLUMNS": "100", "NO_COLOR": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-u", *arguments],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stdout}")
    return done.stdout


def truestep(*arguments):
    return python("-m", "truestep", *arguments)


def part(text, first, after):
    """From the first match of one pattern at the start of a line, up to the next match of the other."""
    return re.search(rf"^{first}.*?(?=^{after}|\Z)", text, re.DOTALL | re.MULTILINE)[0].rstrip() + "\n"


def tutorial():
    script = Path(shutil.copy(ROOT / "examples/small_batches.py", "."))
    report = truestep("run", "--out", "before", "--json", "before.json", script.name)
    findings = [
        each for each in json.loads(Path("before.json").read_text())["findings"] if each["kind"] == "fault"
    ]
    if [each["id"] for each in findings] != ["slow-conversion", "per-sample-loading"]:
        sys.exit(f"These are not the findings that the tutorial describes:\n{report}")
    tuned = truestep("tune", "--patch", "faster.patch", script.name)
    subprocess.run(["patch", "-p1", "--input", "faster.patch"], check=True, capture_output=True)
    if truestep("run", "--out", "after", script.name).split("truestep:")[0] != report.split("truestep:")[0]:
        sys.exit("The tutorial's change altered the losses")
    return {
        "tutorial-report": part(report, "truestep:", "Saved in"),
        "tutorial-tune": part(tuned, "truestep tune:", r"\Z"),
        "tutorial-comparison": truestep("compare", "before", "after"),
    }


def moved_wait():
    shutil.copy(ROOT / "examples/moved_wait.py", ".")
    report = python("-m", "tests.null_gpu", sys.executable, "-m", "truestep", "run", "moved_wait.py")
    return {"moved-wait": part(report, "truestep:", r"1\. ") + "[...]\n" + part(report, " +clock", "$")}


def trainer():
    Path("train.py").write_text(TRAINER)
    return {"trainer": "".join(part(truestep("run", "train.py"), " +clock", "$").splitlines(True)[:7])}


def inside():
    Path("train.py").write_text(RESNET)
    return {"inside": part(truestep("run", "train.py"), "backward", "$")}


def job():
    report = truestep("report", str(ROOT.parent / "shared/traces/v100-dlrm-8-ranks"))
    return {"job": part(report, "Job:", r"(\S|$)")}


def loader():
    """The first example on Loader's page, as it stands there."""
    Path("train.py").write_text(
        re.search(r"```python\n(.*?)```", (DOCS / "loader.md").read_text(), re.DOTALL)[1]
    )
    return {"explain": python("train.py")}


RUNS = {run.__name__: run for run in (tutorial, moved_wait, trainer, inside, job, loader)}


def main(names):
    if not set(names) <= RUNS.keys():
        sys.exit(f"NAME is one of: {', '.join(RUNS)}")
    blocks = {}
    for name in names or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            blocks |= RUNS[name]()
            os.chdir(ROOT)
    for page in DOCS.glob("*.md"):
        old = page.read_text(encoding="utf-8")
        new = BLOCK.sub(lambda found: found[1] + blocks[found[2]] if found[2] in blocks else found[0], old)
        if new != old:
            page.write_text(new, encoding="utf-8")
            print(f"Wrote {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main(sys.argv[1:])

"""`recomputed-prefix`: a model that is run on the whole of a growing sequence."""

import pytest

from tests.findings.device.helpers import found, only
from tests.reports import report_from_run
from tests.running import PREAMBLE
from truestep.trace.saved.facts import IN_A_ROW
from truestep.trace.saved.folder import read_run

HEAD = (
    PREAMBLE
    + """\
F = nn.functional
words, head = nn.Embedding(100, 128), nn.Linear(128, 100)
prompt = torch.randint(100, (4, 60))
class Attend(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.qkv, self.out, self.causal = nn.Linear(128, 384), nn.Linear(128, 128), causal
    def forward(self, ids, kept=()):
        q, k, v = self.qkv(words(ids))[:, None].chunk(3, -1)
        k, v = (torch.cat(pair, 2) for pair in zip(kept, (k, v))) if kept else (k, v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal and not kept)
        return head(self.out(mixed[:, 0]).relu()[:, -1]), (k, v)
"""
)
DECODING = """
    attend = Attend({})
    with torch.no_grad():
        for _ in range(30):
            scores, _ = attend(prompt)  # cause
            prompt = torch.cat([prompt, scores.argmax(1, keepdim=True)], 1)
"""

FAULTS = {
    "joined": DECODING.format(""),
    "a list, and a recurrent layer": """
        class Recur(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.LSTM(128, 128, batch_first=True)
            def forward(self, ids):
                return head(self.rnn(words(ids))[0][0, -1])
        recur, text = Recur(), prompt[0].tolist()
        with torch.no_grad():
            for _ in range(30):
                scores = recur(torch.tensor([text]))  # cause
                text.append(scores.argmax().item())
    """,
    "a slice of a buffer, with a mask": """
        layer = nn.TransformerDecoderLayer(128, 2, 256, batch_first=True)
        whole = nn.Sequential(layer).eval()
        def score(ids):
            mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
            return head(layer(words(ids), memory, tgt_mask=mask)[:, -1])
        memory = torch.randn(4, 2, 128)
        with torch.inference_mode():
            for at in range(35, 60):
                scores = score(prompt[:, :at])  # cause
                prompt[:, at] = scores.argmax(1)
    """,
    "a function, for many prompts": """
        attend = Attend()
        @torch.no_grad()
        def reply(ids):
            for _ in range(12):
                scores, _ = attend(ids)  # cause
                ids = torch.cat([ids, scores.softmax(1).multinomial(1)], 1)
        for length in (46, 50, 54):
            reply(prompt[:, :length])
    """,
    "inside each training step": """
        attend = Attend()
        update = torch.optim.SGD(attend.parameters(), lr=0.001)
        for _ in range(8):
            ids, loss = prompt, 0
            for _ in range(4):
                scores, _ = attend(ids)  # cause
                ids, loss = torch.cat([ids, scores.argmax(1, keepdim=True)], 1), loss + scores.mean()
            update.zero_grad()
            loss.backward()
            update.step()
    """,
}

SOUND = {
    "a cache": """
        attend, kept = Attend(), ()
        with torch.no_grad():
            for _ in range(30):
                scores, kept = attend(prompt, kept)
                prompt = scores.argmax(1, keepdim=True)
    """,
    "texts sorted by length": """
        attend = Attend()
        with torch.no_grad():
            for length in range(60, 90):
                attend(torch.randint(100, (4, length)))
    """,
    "a longer crop in each update": """
        attend = Attend()
        update = torch.optim.SGD(attend.parameters(), lr=0.001)
        for length in range(40, 60):
            update.zero_grad()
            attend(prompt[:, :length])[0].mean().backward()
            update.step()
    """,
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_found_where_the_model_is_called(saved, name):
    recorded = saved(FAULTS[name], HEAD)
    finding = only(recorded.report, "recomputed-prefix")
    assert finding is recorded.report.findings[0]
    assert finding.where == recorded.script.where("cause")
    assert 0.4 < finding.saves < 0.95
    assert not finding.changes_results and "times as many" not in finding.why
    assert ("recurrent state" in finding.fix.advice) == ("recurrent" in name)


def test_the_first_pass_over_each_prompt_stays(saved):
    run = read_run(saved(FAULTS["a function, for many prompts"], HEAD).folder)
    gain = only(report_from_run(run), "recomputed-prefix").saves
    run.recording.loops[0].intake.lengthened = IN_A_ROW - 1  # as with a single prompt
    assert 0.02 < only(report_from_run(run), "recomputed-prefix").saves - gain < 0.1


@pytest.mark.parametrize("name", SOUND)
def test_other_inputs_that_grow_are_left_alone(saved, name):
    recorded = saved(SOUND[name], HEAD)
    assert recorded.report.loops[0].flow.actions
    assert not found(recorded.report, "recomputed-prefix")


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_generate_is_told_to_keep_its_cache_whatever_else_has_that_name(saved, is_wrapped):
    wrapper = "def generate(*given): pass" if is_wrapped else "pass"
    recorded = saved(f"""
        from transformers import GPT2Config, GPT2LMHeadModel
        {wrapper}
        sizes = dict(n_layer=1, n_embd=128, n_head=1, vocab_size=30, eos_token_id=None, bos_token_id=None)
        gpt = GPT2LMHeadModel(GPT2Config(**sizes)).eval()
        gpt.generate(torch.ones(4, 100, dtype=torch.long), max_new_tokens=30, use_cache=False)
        """)
    fix = only(recorded.report, "recomputed-prefix").fix
    assert "use_cache=True" in fix.code and fix.edits


def test_a_model_that_looks_ahead_gets_no_promise(saved):
    finding = only(saved(DECODING.format("causal=False"), HEAD).report, "recomputed-prefix")
    assert finding.changes_results

"""What each loop is for, what one of its steps gets through, and what is no loop."""

import pytest

from tests.running import PREAMBLE, record

MODELS = (
    PREAMBLE
    + """\
import numpy as np
class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.words, self.head = nn.Embedding(64, 8), nn.Embedding(20, 8), nn.Linear(8, 20)
    def forward(self, ids):
        h = self.places(torch.arange(ids.shape[1]).expand_as(ids)) + self.words(ids)
        return self.head(nn.functional.scaled_dot_product_attention(h, h, h))
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = nn.Embedding(20, 8), nn.GRU(8, 8), nn.Linear(8, 20)
    def forward(self, ids, state=None):
        h, state = self.cell(self.words(ids), state)
        return self.head(h), state
class World:
    def look(self): return np.ones((6, 8), np.float32)
    def act(self, action): return self.look(), 1.0
lm, rnn, world, policy = Language().eval(), Recurrent().eval(), World(), nn.Linear(8, 3)
ids, seen, rows = torch.randint(20, (3, 5)), world.look(), np.ones((200, 8), np.float32)
def no_gradients():
    for each in (lm, rnn, policy.eval(), model.eval()): each.requires_grad_(False)
"""
)

# The body of a loop of 12 steps without gradients; its role, and the samples and tokens in a step.
UNTRAINED = {
    "sampling, with the context cropped": (
        "ids = torch.cat([ids, torch.multinomial(lm(ids[:, -5:])[:, -1].softmax(-1), 1)], 1)",
        ("generation", None, 3),
    ),
    "greedy, from a list": (
        "text = text if i else [1, 2]; out = lm(torch.tensor([text])); text.append(int(out[0, -1].argmax()))",
        ("generation", None, 1),
    ),
    "choosing at every position, and keeping the last": (
        "ids = torch.cat([ids[:1, 1:], lm(ids[:1]).argmax(-1)[:, -1:]], 1)",
        ("generation", None, 1),
    ),
    "with a cache, and time first": (
        "last = last if i else ids[:1]; out, h = rnn(last, h if i else None); last = out.argmax(-1)",
        ("generation", None, 5),
    ),
    "scoring a text": ("hits = (lm(ids).argmax(-1) == ids).sum().item()", ("eval", 3, 15)),
    "scoring the last word": ("hits = (lm(ids)[:, -1].argmax(-1) == ids[:, 0]).sum()", ("eval", 3, 15)),
    "a recurrent state is no feedback": (
        "out, h = rnn(ids, h if i else None); h = h.detach()",
        ("eval", None, 15),
    ),
    "acting": (
        "action = policy(torch.from_numpy(seen)).argmax(1); seen, reward = world.act(action.numpy())",
        ("rollout", 6, None),
    ),
    "acting in one statement": ("seen, _ = world.act(policy(torch.tensor(seen)))", ("rollout", 6, None)),
    "acting by chance, and looking afterwards": (
        "odds = policy(torch.tensor(world.look())).softmax(1); world.act(odds.multinomial(1))",
        ("rollout", 6, None),
    ),
    "predicting from NumPy": (
        "part = rows[i * 6 :][:6]; part = policy(torch.from_numpy(part)).argmax(1).numpy(); print(part)",
        ("eval", 6, None),
    ),
    "a count that may depend on the result": (
        "at = at if i else 0; _, count = world.act(model(x[int(at) % 2 :][:2])); at += count",
        (None, 2, None),
    ),
    "denoising": ("noise = model(x); x = x - 0.1 * noise + torch.randn_like(x)", (None, 4, None)),
}


def per_step(loop):
    return tuple(rate and round(rate * loop.step_ms / 1000, 2) for rate in loop.throughput[1:])


@pytest.mark.parametrize("case", UNTRAINED)
def test_a_loop_that_does_not_train_is_named_by_what_it_does(tmp_path, case):
    body, expected = UNTRAINED[case]
    lines = "".join(f"    {statement}\n" for statement in body.split("; "))
    (loop,) = record(tmp_path, f"no_gradients()\nfor i in range(12):\n{lines}", MODELS).report.loops
    assert (loop.role, *per_step(loop)) == expected
    assert (loop.kind, loop.steps + loop.warmup_steps) == ("eval", 12)


def test_decoding_is_counted_in_tokens_inside_a_loop_over_prompts(tmp_path, fake_clock):
    body = """
        no_gradients()
        for ids in DataLoader(torch.randint(20, (12, 4)), batch_size=2):
            for _ in range(10):  # token
                ids = torch.cat([ids, lm(ids)[:, -1:].argmax(-1)], 1)
                time.sleep(0.02)
        """
    recorded = record(tmp_path, body, MODELS, windowed=False)
    assert recorded.counts() == {recorded.script.where("token"): 60}
    loop = recorded.loop("token")
    assert (loop.role, loop.throughput.tokens_per_s) == ("generation", pytest.approx(100, rel=0.02))


def test_a_rollout_and_its_update_are_a_cycle_and_validation_is_not(tmp_path, fake_clock):
    body = """
        for turn in range(4):
            for t in range(20):  # rollout
                with torch.no_grad():
                    action = policy(torch.from_numpy(seen)).argmax(1)
                time.sleep(0.02)
                seen, reward = world.act(action)
            for _ in range(10):  # update
                time.sleep(0.01)
                learn(x, y)
            with torch.no_grad():
                for _ in range(8):  # test
                    model(x)
                    time.sleep(0.001)
        """
    recorded = record(tmp_path, body, MODELS, windowed=False)
    loops, (cycle,) = recorded.report.loops, recorded.report.budget.cycles
    assert [loops[index] for index in cycle.loops] == [recorded.loop("rollout"), recorded.loop("update")]
    assert (cycle.count, cycle.seconds) == (4, pytest.approx([0.4, 0.1], rel=0.1))
    assert [loop.role for loop in loops] == ["rollout", "train", "eval"]


def test_stray_calls_are_no_loop_and_a_few_slow_steps_are_one(tmp_path, fake_clock):
    body = """
        def call(seconds):
            with torch.no_grad():
                model(x)
            time.sleep(seconds)  # sleep
        for _ in range(8):
            call(0.005)
        for epoch in range(7):
            for x, y in DataLoader(table(40), 4):  # train
                learn(x, y)
                time.sleep(0.02)
            call(0.005)
        for _ in range(3):  # slow
            call(0.5)
        """
    recorded = record(tmp_path, body, windowed=False)
    assert recorded.counts() == {recorded.script.where("train"): 70, recorded.script.where("slow"): 3}


def test_a_few_calls_alone_are_no_loop(tmp_path, fake_clock):
    assert record(tmp_path, "for _ in range(3):\n    model(x)", windowed=False).report.loops == []


@pytest.mark.slow
def test_transformers_generate_has_a_step_for_each_token(tmp_path):
    pytest.importorskip("transformers")
    body = """
        from transformers import GPT2Config, GPT2LMHeadModel
        sizes = dict(n_layer=1, n_embd=8, n_head=1, vocab_size=30, eos_token_id=None, bos_token_id=None)
        gpt, ids = GPT2LMHeadModel(GPT2Config(**sizes)).eval(), torch.ones(3, 4, dtype=torch.long)
        gpt.generate(ids, max_new_tokens=60)  # cached
        gpt.generate(ids, max_new_tokens=40, use_cache=False, do_sample=True)  # anew
        for prompt in range(5):  # prompts
            gpt.generate(ids, max_new_tokens=20)
        """
    recorded = record(tmp_path, body)
    steps = {"cached": 60, "anew": 40, "prompts": 100}
    assert recorded.counts() == {recorded.script.where(tag): count for tag, count in steps.items()}
    assert {(loop.role, *per_step(loop)) for loop in recorded.report.loops} == {("generation", None, 3)}


@pytest.mark.cuda
@pytest.mark.parametrize("trains", [True, False])
def test_a_loop_that_only_replays_a_graph_is_found(tmp_path, trains):
    body = f"""
        def main():
            model.cuda()
            a, b, graph = x.cuda(), y.cuda(), torch.cuda.CUDAGraph()
            def step():
                torch.cuda._sleep(int(2 * 1.7e6))
                learn(a, b) if {trains} else model(a)
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    step()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph):
                step()
            for _ in range(100):  # replay
                graph.replay()
            torch.cuda.synchronize()
        main()
        """
    recorded = record(tmp_path, body)
    assert recorded.counts() == {recorded.script.where("replay"): 100}
    loop = recorded.loop("replay")
    assert (loop.role, loop.verdict) == ("train" if trains else None, "compute")


ROLLOUT_IN_A_LIBRARY = """
        LIBRARY = '''
        def collect():
            for t in range({}):
                with torch.no_grad():
                    model(torch.ones(1, 8)).numpy()
        def update():
            for _ in range(10):
                model[0](torch.ones(64, 8)).sum().backward()
                optimizer.step()
        def fit():
            for turn in range(4):
                collect()
                update()
        '''
        exec(compile(LIBRARY, "<library>", "exec"))
        fit()
        """


def test_an_updates_batch_is_not_counted_among_the_samples_of_a_librarys_rollout(tmp_path):
    loops = record(tmp_path, ROLLOUT_IN_A_LIBRARY.format(60)).report.loops
    (rollout,) = (loop for loop in loops if loop.kind != "train")
    assert rollout.throughput.samples_per_s == pytest.approx(1000 / rollout.step_ms)


@pytest.mark.parametrize("steps", [53, 56, 60])
def test_a_rollout_is_a_loop_though_its_last_steps_were_only_counted(tmp_path, fake_clock, steps):
    loops = record(tmp_path, ROLLOUT_IN_A_LIBRARY.format(steps), windowed=False).report.loops
    assert {loop.kind: loop.timing.all_steps for loop in loops} == {"eval": 4 * steps, "train": 40}

"""The report in plain words, shared by the terminal and the page. Backticks mark code."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from truestep.analysis.ledger import BACKWARD, EARLIER, MISSING, SHARES, UNLINKED, Share
from truestep.analysis.profile import LoopProfile
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import grouped, largest, summed
from truestep.analysis.views.costs import Cause, InputCost, SiteCost
from truestep.analysis.views.waiting import MISLEADING
from truestep.findings.engine import is_aside
from truestep.findings.memory import Leak
from truestep.findings.model import Finding
from truestep.report.listing import snippet, with_model_as_one
from truestep.report.model import Report
from truestep.text import clip, counted, duration, figure, listed, percent, short_where, size, split_where

NO_LOOPS = "There are no steps to report."  # a warning says why
SETTINGS = "Settings to try, of unknown gain"

# A wait or a site is worth a sentence from this share of the step up.
_NOTABLE = 0.05
_VISIBLE = 0.005  # a smaller share would be printed as 0%
_LEAST_OUTSIDE_MS = 100.0  # any script spends this long on starting
_LARGE = 0.1  # of its whole: a part that matters
_MOST = 0.6  # of a whole: parts that make so much stand for it
_FURTHER_CAUSE = 0.15  # of a wait: a second or third cause with less would only lengthen the sentence
_ROUNDING = 0.03  # of the step: how far shares that were scaled apart may disagree
_UNNOTICED = 1.05  # a slowdown within the noise between steps
_HIDDEN = 1.2  # how far a worker's time must exceed the wait for it, to be more than noise

_ROLES = {
    "train": "Training loop",
    "eval": "Evaluation loop",
    "rollout": "Rollout loop",
    "generation": "Generation loop",
    None: "Loop",
}
_ACTIVITIES: dict[Share, tuple[str, str]] = {
    "input": ("Input", "fetching batches"),
    "transfer": ("Transfer", "copying data to or from the GPU"),
    "host": ("Host work", "Python and dispatch"),
    "compute": ("Compute", "PyTorch's operators"),
    "communication": ("Communication", "exchanging data with other ranks"),
}
_KINDS_OF_INPUT = {"dataset": "the dataset, over several lines", "transform": "the transforms together"}
_ON_A_DEVICE = {"compute": "GPU work", "host": "Python, launches and CPU operators"}

# Sites that stand for work of which the recording tells no more.
STAND_INS = {
    EARLIER.op: "work launched before recording began",
    UNLINKED.op: "work whose launch was not recorded",
    MISSING.op: "work that is missing from the recording",
}


def loop_name(loop: LoopProfile) -> str:
    name = _ROLES[loop.role]
    return f"{name} at {short_where(loop.where)}" if loop.where else name


def pace(loop: LoopProfile) -> str:
    unit, rates = "token" if loop.role == "generation" else "step", loop.throughput
    speeds = (("samples", rates.samples_per_s), ("tokens", rates.tokens_per_s))
    told = [f"{figure(speed)} {what}/s" for what, speed in speeds if speed]
    each = f"{duration(loop.step_ms)} a {unit}, over {counted(loop.steps, unit)}"
    return f"{each}; {', '.join(told)}" if told else each


def shares(loop: LoopProfile) -> list[tuple[Share, float]]:
    """The shares that are large enough to show, largest first."""
    shown = [(share, loop.share[share]) for share in SHARES if loop.share.get(share, 0) >= _VISIBLE]
    return sorted(shown, key=lambda pair: -pair[1])


def has_gaps(loop: LoopProfile) -> bool:
    """Whether work that was not recorded may have kept the device busier than it seems."""
    return loop.share.get("unknown", 0) >= 0.01 or loop.verdict == "unknown"


def device_busy(loop: LoopProfile) -> str | None:
    if loop.device_busy is None:
        return None
    return f"GPU busy {'at least ' * has_gaps(loop)}{percent(loop.device_busy)}"


def verdict(loop: LoopProfile) -> str:
    part = loop.share.get(loop.verdict, 0.0)
    if loop.verdict == "unknown":
        missing = f"{percent(part)} of each step" if part >= _VISIBLE else "part of each step"
        return f"No verdict: the recording does not show what happened in {missing}."
    name, activity = _ACTIVITIES[loop.verdict]
    if loop.device_busy is not None:
        activity = _ON_A_DEVICE.get(loop.verdict, activity)
        # A fetch may also run kernels of its own.
        idle = 1 + _ROUNDING - loop.device_busy - loop.share.get("unknown", 0) - loop.share.get("host", 0)
        if loop.verdict == "host" or (loop.verdict == "input" and idle >= part):
            activity += ", while the GPU is idle"
    told = f"{percent(part)} of each step goes to {activity}."
    most = largest(loop.share)
    if part >= loop.share[most]:
        return f"{name} is the largest share: {told}"
    leader = _ACTIVITIES[most][0] if most in _ACTIVITIES else "Unrecorded work"
    return f"{leader} is the largest share, at {percent(loop.share[most])}, but {told}"


def largest_input(report: Report, loop: LoopProfile) -> str:
    """One part where it stands out, or else the kind of part that takes most."""
    totals = summed((part.kind, part.ms) for part in loop.input)
    first, kind = loop.input[0], largest(totals)
    if kind in _KINDS_OF_INPUT and first.ms < _MOST * totals[kind]:
        return f"{_KINDS_OF_INPUT[kind]}: {cost_in_step(totals[kind], loop)}"
    return f"{input_part(report, loop, first)}: {cost_in_step(first.ms, loop)}"


def misleading_sites(loop: LoopProfile) -> list[SiteCost]:
    """The sites that look slow only because they wait, the longest wait first."""
    sites = [
        site
        for site in loop.sites
        if site.wait_ms >= _NOTABLE * loop.step_ms > 0 and site.clock_ms >= MISLEADING * site.true_ms
    ]
    return sorted(sites, key=lambda site: -site.wait_ms)


def wait(report: Report, site: SiteCost) -> str:
    sentence = (
        f"{site_label(report, site)} shows {duration(site.clock_ms)} but costs {duration(site.true_ms)}; "
        f"{'the launch queue is full, so ' if site.wait_kind == 'queue-full' else ''}"
        f"it waits for {causes(site.waited_for, site.where)}."
    )
    if site.wait_kind == "copy" and site.copy_ms >= 0.0005:
        sentence += f" The copy itself takes {duration(site.copy_ms)}."
    return sentence


def full_queue(loop: LoopProfile) -> str | None:
    """A full queue blocks whichever launch comes next, so it is told once for the loop."""
    sites = [site for site in loop.sites if site.wait_kind == "queue-full"]
    blocked = sum(site.wait_ms for site in sites)
    if not blocked >= _NOTABLE * loop.step_ms > 0:
        return None
    awaited = causes((cause for site in sites for cause in site.waited_for), loop.where)
    told = f"The launch queue is full: launches block for {duration(blocked)} a step, waiting for {awaited}."
    return " ".join(filter(None, [told, _head_start(loop)]))


def _head_start(loop: LoopProfile) -> str | None:
    """The steps that the host got through before the queue first filled."""
    # A detailed window empties the queue. For such a run, the finding on the queue tells the story.
    if loop.series is None or not all(loop.series.timed):
        return None
    fast = [ms < _MOST * loop.step_ms for ms in loop.series.host_ms]
    # Start-up may slow the very first steps.
    first = next((row for row in range(min(len(fast), loop.warmup_steps + 2, 5)) if fast[row]), None)
    if first is None or all(fast[first:]):
        return None
    end = fast.index(False, first)
    count, looked = loop.series.first[end], sorted(loop.series.host_ms[first:end])[(end - first) // 2]
    steps = f"{count:,} steps" if count > 1 else "step"
    return f"The first {steps} only looked fast ({duration(looked)}), while the queue was filling."


def waits(report: Report, loop: LoopProfile, limit: int) -> list[tuple[str, SiteCost]]:
    """The sentences on misleading times, each with the site that it is about."""
    if loop.device_busy is None and loop.verdict == "unknown":
        return []  # with no device records, nobody knows what a line costs
    queue = full_queue(loop)
    sites = [site for site in misleading_sites(loop) if not (queue and site.wait_kind == "queue-full")]
    told = [(site.wait_ms, wait(report, site), site) for site in sites[:limit]]
    if queue:
        blocked = [site for site in loop.sites if site.wait_kind == "queue-full"]
        told.append((sum(site.wait_ms for site in blocked), queue, max(blocked, key=lambda s: s.wait_ms)))
    return [(sentence, site) for _, sentence, site in sorted(told, key=lambda item: -item[0])[:limit]]


def causes(waited_for: Iterable[Cause], seen_from: str | None) -> str:
    """Such as "the conv2d on lines 27 and 28", or "softmax and bmm in `Attention`" where no line is known."""
    totals = summed(((c.where, c.op, inside(c), bool(c.function)), c.ms) for c in waited_for)
    whole = sum(totals.values())
    named = sorted(((key, ms) for key, ms in totals.items() if any(key)), key=lambda pair: -pair[1])
    main = [
        (key, ms)
        for rank, (key, ms) in enumerate(named[:3])
        if ms >= (_FURTHER_CAUSE if rank else _NOTABLE) * whole
    ]
    if not main:
        return "earlier work on the GPU"
    here = (split_where(seen_from) or ("", 0))[0]
    lines_of: dict[tuple[str, str | None, str | None], list[int]] = {}
    for (where, op, module, lineless), _ in main:
        file, line = (None if lineless else split_where(where)) or (None, 0)
        lines_of.setdefault((module, op, file), []).append(line)
    within = grouped(
        (at, _cause_name(op, file, sorted(lines), here)) for (at, op, file), lines in lines_of.items()
    )
    names = [name for at, own in within.items() for name in (*own[:-1], own[-1] + at)]
    return listed(names if sum(ms for _, ms in main) >= _MOST * whole else [*names, "other work"])


def inside(place: SiteCost | Cause) -> str:
    """Its module, or else the function that stands in for its line."""
    name = short_module(place.module) if place.module else place.function
    return f" in `{clip(name, 80)}`" if name else ""


def _cause_name(op: str | None, file: str | None, lines: list[int], here: str) -> str:
    name = operator(op) if op else "work"
    if file is None:
        return name
    numbers = listed([str(line) for line in lines])
    if file == here:
        return f"the {name} on line{'s' * (len(lines) > 1)} {numbers}"
    return f"the {name} at {short_where(file)}:{numbers}"


def operator(op: str) -> str:
    return STAND_INS.get(op) or clip(op.removeprefix("aten::"), 48)


def site_label(report: Report, site: SiteCost | Cause) -> str:
    if site.where is None and (site.module or site.activity):
        part = f"`{clip(site.module or site.activity or '', 60)}`"
        return f"{part} (`{clip(site.op, 48)}`)" if site.module and site.op else part
    if site.where is None:
        return f"`{clip(site.op, 60)}`" if site.op else "Time outside any operator"
    code = snippet(report, site.where) or (site.op and clip(site.op, 48))
    return short_where(site.where) + (f" `{code}`" if code else "") + inside(site)


def input_part(report: Report, loop: LoopProfile, part: InputCost) -> str:
    # A library's work is placed on the loop's own line, which says nothing about it.
    where = None if part.where == loop.where else part.where
    if part.kind == "dataset" and where:
        return site_label(report, Cause(where, part.name, part.ms))
    name = f"`{clip(part.name, 48)}`" if part.kind == "transform" else clip(part.name, 60)
    return f"{name} ({short_where(where)})" if where else name


def passes_on(site: SiteCost | None, loop: LoopProfile) -> str | None:
    """Why a `backward()` line shows much more than it costs."""
    if (
        site
        and site.op == BACKWARD
        and site.clock_ms - site.wait_ms - site.true_ms >= _NOTABLE * loop.step_ms
    ):
        return f"charged to the forward {'lines' if site.where else 'operators'}"
    return None


def in_a_worker(part: InputCost) -> str | None:
    return f"{duration(part.work_ms)} in a worker" if part.work_ms > _HIDDEN * part.ms else None


def input_matters(loop: LoopProfile) -> bool:
    return bool(loop.input) and loop.share.get("input", 0) >= _LARGE


def cost_in_step(ms: float, loop: LoopProfile) -> str:
    return f"{duration(ms)} ({percent(ms / loop.step_ms)} of the step)"


def gain(finding: Finding) -> str:
    if finding.memory:
        return (
            f"keeps {size(finding.memory.growth.rate)} a step"
            if isinstance(finding.memory, Leak)
            else "post-mortem"
        )
    if finding.touches is not None:
        return f"could touch {percent(finding.touches)}"
    if finding.saves is None:
        return finding.kind if is_aside(finding) else "gain unknown"
    if finding.saves > 0:
        return f"saves {'at most ' * finding.at_most}{percent(finding.saves)}"
    return "explanation, no gain" if finding.kind == "explanation" else "no gain in time"


def setting_name(report: Report, setting: Finding) -> str:
    share = gain(setting) + f" of loop {setting.loop + 1}" * bool(setting.loop)
    place = f" at {short_where(setting.where)}" if setting.where else ""
    return f"{setting.id}{place} ({'; '.join([share, *caveats(setting, report)])})"


def advice_label(finding: Finding) -> str:
    return "To try:" if is_aside(finding) else "Fix:"


def caveats(finding: Finding, report: Report) -> list[str]:
    notes = ["changes results"] * finding.changes_results
    if finding.rank is not None:
        notes.append(f"rank {finding.rank}")
    if finding.overlaps:
        others = listed(map(str, sorted(map(report.number_of, finding.overlaps))))
        notes.append(f"overlaps {others}: gains do not add")
    return notes


def silence(report: Report, index: int) -> list[tuple[str, str]]:
    """For a loop with no change that is known to gain much: headed lines on how little that proves."""
    loop, findings = report.loops[index], [each for each in report.findings if each.loop == index]
    notable = [each for each in findings if (each.saves or 0.0) >= _NOTABLE]
    if not all(each.at_most for each in notable):
        return []
    if notable:
        head = "Each gain of 5% or more is only an upper bound."
    elif any(each.kind == "fault" and each.saves != 0 for each in findings):
        head = "No change is known to gain 5% or more."
    else:
        head = "Too little was seen to judge." if loop.verdict == "unknown" else "No known fault found."
    time = takes(report, loop) if loop.verdict == "unknown" else None  # or else the headline has said it
    lines = [(head, time or "")]
    if coverage := report.coverage.get(loop):
        lines.append(("Checked:", f"{'; '.join(coverage.checked) or 'next to nothing'}."))
        lines.append(("Not seen:", f"{'; '.join(coverage.unseen)}."))
    return lines


def takes(report: Report, loop: LoopProfile) -> str | None:
    """The few sites that take most of the step."""
    if not loop.step_ms > 0:
        return None
    parts: dict[str, float] = defaultdict(float)
    for site in with_model_as_one(list(loop.sites)):
        name = short_where(site.where) if site.where and report.sources else site_label(report, site)
        if site.op == MISSING.op and site.where is None:
            name = "work that was not recorded"
        parts[name.replace("Time outside", "Python outside")] += site.true_ms / loop.step_ms
    ranked = sorted(parts, key=lambda name: -parts[name])[:3]
    main = [
        f"{name} ({percent(parts[name])})" for name in ranked if parts[name] >= _NOTABLE or name == ranked[0]
    ]
    return f"The time goes to {listed(main)}." if main else None


def startup(loop: LoopProfile) -> str | None:
    if not loop.warmup_steps and loop.startup_ms < 0.5:
        return None
    warmup = f", with {counted(loop.warmup_steps, 'warm-up step')}" if loop.warmup_steps else ""
    return f"Start-up, left out: {duration(loop.startup_ms)}{warmup}."


def compiling(loop: LoopProfile) -> str | None:
    time, count = duration(loop.record.compiling / 1e6), loop.record.compiles
    return f"Compiling, left out: {time}, in {counted(count, 'compilation')}." if count else None


def ranks(report: Report, loop: LoopProfile) -> str | None:
    """Whose step is shown, and how much of the time on collectives is only waiting."""
    if not loop.ranks:
        return None
    told = f"{counted(len(loop.ranks), 'rank')}; the step is shown as rank {loop.rank} ran it."
    for index, each in enumerate(report.findings):
        if each.id == "slow-rank" and report.loops[each.loop] is loop and each.rank == loop.rank:
            told += f" That rank makes the others wait (finding {report.number_of(index)})."
            break
    waiting = {each.rank: each.waiting_ms for each in loop.ranks if each.waiting_ms is not None}
    if not waiting:
        return told
    exchange = max(each.communication_ms or 0.0 for each in loop.ranks)
    told += f" With no rank late, communication would take {duration(exchange)} a step."
    longest = largest(waiting)
    named = [rank for rank in waiting if rank in (longest, loop.rank) and waiting[rank] > 0.01 * loop.step_ms]
    times = [f"{duration(waiting[rank])} on rank {rank}" for rank in sorted(named, key=waiting.__getitem__)]
    most = " (the most)" * (len(waiting) > 2)
    return f"{told} Waiting for slower ranks adds {listed(times)}{most}." if times else told


def outside(report: Report, limit: int) -> str | None:
    """The time outside every loop, where it is enough to matter."""
    total = sum(cause.ms for cause in report.outside)
    inside = sum(loop.step_ms * loop.steps for loop in report.loops)
    if not total > (max(_LARGE * inside, _LEAST_OUTSIDE_MS) if report.loops else 0):
        return None
    largest = sorted((cause for cause in report.outside if cause.where), key=lambda cause: -cause.ms)
    parts = [
        f"{duration(cause.ms)} at {site_label(report, cause)}"
        for cause in largest[:limit]
        if cause.ms >= _LARGE * total
    ]
    told = f"{duration(total)}{', with ' if parts else ''}{listed(parts) if parts else ''}."
    if report.loops:
        return f"Outside any loop: {told}"
    return f"Sampled time: {told} The time of an operator such as `a @ b` may show on a later line."


def overhead(loops: Sequence[LoopProfile]) -> str | None:
    slowdowns = [loop.window_slowdown for loop in loops if loop.window_slowdown is not None]
    if not slowdowns:
        return None
    most = "up to " if len(slowdowns) > 1 else ""
    if max(slowdowns) < _UNNOTICED:
        return "Overhead: the few steps recorded in detail ran within 5% of the others."
    return f"Overhead: steps recorded in detail took {most}{max(slowdowns):.1f}x as long; that is taken out."

"""Pictures that are handled far larger than they are used, and whole files that are read for a part."""

from collections.abc import Iterator
from dataclasses import replace
from math import sqrt

from truestep.analysis.code.reads import route_of_read
from truestep.analysis.code.routes import Route, Routes
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.analysis.views.input_sources import InputSource, sources_of
from truestep.analysis.views.reading import FAR_MORE_READ
from truestep.findings.fixes.editing import or_trial
from truestep.findings.fixes.keeping import read_once
from truestep.findings.fixes.smaller_input import cut_first, drafted, mapped, read_in_parts, smaller_copies
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.phrases import library_name, line_list
from truestep.text import figure
from truestep.trace.saved.reading import JPEG, SizeRecord

_ID = "oversized-input"
# Times as large as what is used. ImageNet's pictures have four times the pixels of a crop, with good reason.
_LEAST_PICTURE = 6
_FAR_MORE = 2  # times the decoding: other work at full size that takes less goes when the files are smaller
_LEAST_READING = 0.2  # of the time at full size: with less, the line that reads is not the one to name
_DRAFTS = (8, 4, 2)  # by which a JPEG decoder can divide each side
# A JPEG's bytes must all be decoded at any size, and each costs as much as this many pixels. Of the work on
# pixels, the second stays, and the rest goes down with the side.
_BYTE_IN_PIXELS, _FIXED_DECODING = 3, 0.15
_USUAL_BYTES = 0.2  # for each pixel of a photo, where it was not read from a file
_NEARLY_AS_GOOD = 0.7  # of what smaller copies save: a change of one line that saves less is not the cure
_MARGIN = 2  # times the side that is used: crops and tiles need room to move in
# Opening a file to map it, and opening it to read it, cost as much as reading this many bytes from memory.
_MAPPING, _OPENING = 800_000, 500_000


def oversized_input(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    for source in sources_of(loop):
        for finding in (*_pictures(source), *_files(source)):
            if finding.frame not in explained:
                yield finding


def _pictures(source: InputSource) -> Iterator[Finding]:
    reading = source.reading
    if not (shrinks := reading.shrinks):
        return
    first, last = shrinks[0], min(shrinks, key=lambda each: each.elements / each.calls)
    ratio = first.given / first.calls / (last.elements / last.calls)
    # Something else may be handed on at full size.
    if ratio < _LEAST_PICTURE or not 0 < _LEAST_PICTURE * reading.handed <= sum(s.given for s in shrinks):
        return
    between, reads = sum(each.before for each in shrinks), reading.pictures
    decoding, shrinking = (sum(each.time for each in records) for records in (reads, shrinks))
    if between > _FAR_MORE * (decoding + shrinking):
        frame, name = source.before(reads, first)
        why = (
            f"{name} works on pictures at full size, and only then are they made {figure(ratio)} times "
            f"smaller. Work at full size takes {source.cost(between)}."
        )
        fix = Fix("Resize or crop first, and do the rest on the small picture. Pixels will differ.")
        change, covers = source.without(between * (1 - 1 / ratio), [*reads, *shrinks])
        yield Finding(_ID, frame, why, fix, change, changes_results=True, covers=covers)
        rest: float = shrinking
    else:
        rest = source.with_their_lines(decoding + between + shrinking, [*reads, *shrinks]) - decoding
    if reads:
        yield _decoding(source, ratio, last, rest)


def _decoding(source: InputSource, ratio: float, last: SizeRecord, rest: float) -> Finding:
    """`rest` is the other time that goes with a picture's size."""
    reads, kinds = source.reading.pictures, {each.kind for each in source.reading.shrinks}
    read, decoding = max(reads, key=lambda each: each.time), sum(each.time for each in reads)
    margin = 1 if kinds == {"resize"} else _MARGIN
    size, frame = (last.width * margin, last.height * margin), source.frame_of(read)
    fix = smaller_copies(size, "crop" in kinds)
    saved = (decoding + rest) * (1 - min(margin**2 / ratio, 1))
    scale = next((each for each in _DRAFTS if each * margin <= sqrt(ratio)), 1)
    # A mask that is opened beside the picture would no longer fit it.
    if read.suffix == JPEG and "crop" not in kinds and scale > 1 and not reads[1:]:
        by_draft = decoding * (1 - _left_by_draft(read, scale)) + rest * (1 - 1 / scale**2)
        if by_draft >= _NEARLY_AS_GOOD * saved:
            line = source.loop.source.at(frame)
            fix, saved = drafted(source.loop, line, size, source.is_own(read)), by_draft
    why = (
        f"Pictures of up to {read.width} by {read.height} are decoded in full, and then "
        f"{'cropped' if last.kind == 'crop' else 'resized'} to {last.width} by {last.height}. Work at full "
        f"size takes {source.cost(decoding + rest)}."
    )
    change, covers = source.without(saved, [*reads, *source.reading.shrinks])
    return Finding(_ID, frame, why, fix, change, changes_results=True, covers=covers)


def _left_by_draft(read: SizeRecord, scale: int) -> float:
    pixels = read.elements / 3
    stays = _BYTE_IN_PIXELS * (read.file_bytes or _USUAL_BYTES * pixels)
    return (stays + pixels * (_FIXED_DECODING + (1 - _FIXED_DECODING) / scale)) / (stays + pixels)


def _files(source: InputSource) -> Iterator[Finding]:
    """Reads of one kind, as of a scan and its labels, have one cure."""
    reading, found = source.reading, list[tuple[SizeRecord, Route]]()
    reads = reading.data + reading.pictures * (not reading.shrinks)
    routes = Routes(source.loop) if reads and reading.handed else None
    for read in filter(source.is_own, reads):
        if routes and read.elements >= FAR_MORE_READ * reading.handed / len(reads):
            route = route_of_read(routes, source.loop.source.at(source.frame_of(read)), read.function)
            # Code that reduces all that it reads has nothing to leave out.
            if route.is_cut and not route.is_summarised and (read.kind == "data" or route.is_chosen):
                found.append((read, route))
    for group in grouped(((each[0].function, each[0].suffix), each) for each in found).values():
        work = frozenset(frame for _, route in group for frame in route.work)
        reads = sorted((read for read, _ in group), key=lambda read: -read.time)
        if sum(read.elements for read in reads) >= FAR_MORE_READ * reading.handed:
            yield _in_part(replace(source, also=work), reads, all(route.by_element for _, route in group))


def _in_part(source: InputSource, reads: list[SizeRecord], by_element: bool) -> Finding:
    read, ratio = reads[0], sum(each.elements for each in reads) / source.reading.handed
    reading = sum(each.time for each in reads)
    time = source.with_their_lines(reading, reads)
    fix, left, is_known = _reading_less(source, reads, ratio)
    name = library_name(read.function) if read.function.endswith("__") else read.function
    why = (
        f"`{name}` reads {figure(read.elements / read.calls)} numbers each time, "
        f"{figure(ratio)} times as many as are used."
    )
    frame, saved = source.frame_of(read), time * (1 - left)
    if source.also:
        frame = frame if reading > _LEAST_READING * time else source.costliest(reads)
        work = [each for each in source.also if frame and each.file == frame.file]
        why += f" They are all worked on{f' in {line_list(work)}' * bool(work)} before the cut."
        why += f" Together that takes {source.cost(time)}."
        fix = fix if read.kind == "picture" else cut_first(by_element, fix.advice)
        saved = time - reading * left - (time - reading) / ratio
    else:
        why += f" That takes {source.cost(time)}."
    change, covers = source.without(saved, reads)
    changes, at_most = read.kind == "picture" or not by_element, not (is_known and by_element)
    return Finding(_ID, frame, why, fix, change, changes, at_most=at_most, covers=covers)


def _reading_less(source: InputSource, reads: list[SizeRecord], ratio: float) -> tuple[Fix, float, bool]:
    """The fix, what it leaves of the reading, and whether that is more than a bound."""
    read = reads[0]
    if read.kind == "picture":
        return smaller_copies((0, 0), is_cropped=True), _MARGIN**2 / ratio, True
    size, is_same = read.file_bytes / read.calls, all(each.files == 1 for each in reads)
    by_mapping = min((_MAPPING + size / ratio) / (_OPENING + size), 1.0)
    lines = [source.loop.source.at(source.frame_of(each)) for each in reads]
    if read.suffix == ".npy" and (not is_same or 1 - by_mapping >= _NEARLY_AS_GOOD):
        return mapped(lines, source.batch_size) or read_in_parts(read, is_same), by_mapping, True
    # An archive stays open, and workers that inherited it would share one position in the file.
    can_keep = is_same and read.suffix != ".npz"
    once = read_once(source.loop.source, lines[0], read.function) if can_keep else None
    return or_trial(read_in_parts(read, is_same), once), 1 / ratio, is_same

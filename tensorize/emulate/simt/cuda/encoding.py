"""Order a kernel's steps, give their values registers, and write them as `kernel.cc` reads them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorize.emulate.simt.cuda.builder import Builder, Step, Target
from tensorize.emulate.simt.cuda.spaces import MASK, shared_layout
from tensorize.support.integers import round_up

Blocks = dict[int, list[Step]]
_BRANCHES = ("jump", "choose")


def _blocks(builder: Builder, first: list[Step]) -> Blocks:
    """By their labels, in the order of the text. Each ends by leaving."""
    blocks, steps = {builder.label().number: first}, first
    for item in builder.steps:
        last = steps[-1] if steps else None
        has_left = last and last.name in (*_BRANCHES, "exit") and last.guard is None
        if isinstance(item, Target) or (last and last.name in _BRANCHES) or has_left:
            (label,) = item if isinstance(item, Target) else builder.label()
            if not has_left:
                steps.append(Step("jump", last.line if last else 0, [], [], [label]))
            steps = blocks[label] = []
        if isinstance(item, Step):
            steps.append(item)
    return blocks


def _in_order(blocks: Blocks) -> Blocks:
    """Each comes after all that lead to it, but for loops, so lanes that part will meet again."""
    places = {label: at for at, label in enumerate(blocks)}

    def successors(label: int) -> Iterator[int]:
        labels = (y for x in blocks[label][-2:] if x.name in _BRANCHES for y in x.options)
        return iter(sorted(labels, key=places.__getitem__, reverse=True))

    entry = next(iter(blocks))
    seen, finished, stack = {entry}, [], [(entry, successors(entry))]
    while stack:
        following = next((x for x in stack[-1][1] if x not in seen), None)
        if following is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, successors(following)))
    order = finished[::-1]
    for label, after in itertools.pairwise(order):
        if blocks[label][-1].name == "jump" and blocks[label][-1].options == [after]:
            blocks[label].pop()
    return {label: blocks[label] for label in order}


def _watched(steps: list[Step]) -> set[int]:
    """The registers of wgmma's products, and those that they are moved to."""
    products = [x for x in steps if x.name == "wgmma"]
    left = [y for x in products for y in x.results + (x.sources[:4] if len(x.sources) > 3 else [])]
    moves, watched = defaultdict[int, list[int]](list), set[int]()
    for step in steps if products else ():
        for source in step.sources if step.is_move else ():
            moves[source] += step.results
    while left:
        if (register := left.pop()) >= 0 and register not in watched:
            watched.add(register)
            left += moves[register]
    return watched


def _with_watches(steps: list[Step], watched: set[int]) -> Iterator[Step]:
    for step in steps:
        reads, writes = ([x for x in side if x in watched] for side in (step.sources, step.results))
        if step.is_move and writes:
            yield replace(step, name="watch_move", results=[], sources=writes + reads)
        elif step.name != "wgmma":
            for name, registers in ("watch_reads", reads), ("watch_writes", writes):
                if registers:
                    yield replace(step, name=name, results=[], sources=registers)
        yield step


def _allocate(builder: Builder, blocks: Blocks, watched: set[int]) -> tuple[dict[int, int], int]:
    """Each value's register, and how many are lasting. Values within one block share the rest."""
    lasting, homes = watched | set(builder.specials.values()), dict[int, int]()
    last_use: dict[int, Step] = {}
    for label, steps in blocks.items():
        for step in steps:
            for value in step.sources if step.guard is None else (step.guard, *step.sources):
                last_use[value] = step
                if value >= 0 and homes.get(value) != label:
                    lasting.add(value)
            for value in step.results:
                last_use[value] = step
                is_whole = step.guard is None or value in builder.temporaries or value in homes
                if homes.setdefault(value, label) != label or not is_whole:
                    lasting.add(value)
    slots = {value: at for at, value in enumerate(sorted(lasting))}
    count, free, ending = len(slots), list[int](), defaultdict(list)
    for value, step in last_use.items():
        if value >= 0 and value not in lasting:
            ending[id(step)].append(value)
    for step in (x for steps in blocks.values() for x in steps):
        for value in step.results:
            if value not in slots:
                slots[value], count = (free.pop(), count) if free else (count, count + 1)
        free += map(slots.__getitem__, ending.get(id(step), ()))
    return slots, len(lasting)


def encode(builder: Builder, registers_at_start: int) -> tuple[bytes, int]:
    """The kernel's file, and its bytes of static shared memory."""
    starts, static_bytes = shared_layout(list(builder.shared))
    first = [
        Step(
            "add",
            0,
            [builder.shared[x]],
            [builder.special("shared"), builder.constant(start)],
            [0, 0],
        )
        for x, start in starts.items()
    ]
    blocks = _in_order(_blocks(builder, first))
    watched = _watched([x for steps in blocks.values() for x in steps])
    if watched:
        blocks = {label: list(_with_watches(steps, watched)) for label, steps in blocks.items()}
    slots, lasting = _allocate(builder, blocks, watched)
    places, code = {}, list[Step]()
    for label, steps in blocks.items():
        places[label] = len(code)
        code += steps
    names = {x: at for at, x in enumerate({*builder.specials, *(step.name for step in code)})}
    arrays = {(start, 0 if x.nbytes is None else start + x.nbytes) for x, start in starts.items()}
    frames = {name: frame.content for name, frame in builder.frames.items()}
    data = np.frombuffer(frames["data"].ljust(round_up(len(frames["data"]), 8), b"\0"), np.uint64)
    words = [max(slots.values(), default=0) + 1, lasting, round_up(len(frames["local"]), 16)]
    words += [len(frames["param"]), registers_at_start, len(builder.constants), *builder.constants]
    words += [
        len(builder.specials),
        *(y for x, at in builder.specials.items() for y in (slots[at], names[x])),
    ]
    words += [
        len(arrays),
        *(y for x in sorted(arrays) for y in x),
        len(data),
        *data.tolist(),
        len(code),
    ]
    for step in code:
        options = [places[x] for x in step.options] if step.name in _BRANCHES else step.options
        options = [len(options), *options] if step.name == "choose" else options
        guard = (0, 0) if step.guard is None else (-1 if step.is_negated else 1, slots[step.guard])
        operands = [x if x < 0 else slots[x] for x in step.results + step.sources]
        words += (
            names[step.name],
            step.line,
            *guard,
            len(operands),
            len(options),
            *operands,
            *options,
        )
    content = np.array([x & MASK for x in words], np.uint64).tobytes()
    return " ".join(names).encode() + b"\n" + content, static_bytes

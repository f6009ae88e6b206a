"""The choice of tokens, in three kernels. Each job is one question about one row of logits.

`summarise` and `edit` spread a row over the card, a block to a program. `choose` has one program
for a job, so it must not read the whole row: it looks at the peak of each chunk, and copies the few
tokens that can matter to a shortlist. No job reads another's memory, and every sum has a fixed
order, so a job's bits are its own.
"""

import torch
import triton
import triton.language as tl

# A job, in int64. Offsets count 32-bit words.
(
    KIND,
    ROW,  # of the logits
    PARAMS,  # the offset of its registered parameters among the tables
    COUNT,  # top-k, or the length of a list; 0 for neither
    SEED,
    STEP,
    TARGET,
    OUTPUT,  # the offset of its list or row among the answers
    EDITED,  # 1 if the edits apply
    EDITS,  # the offset, among the jobs, of: its output's tokens, their counts, bans, a mask
    OUTPUT_TOKENS,  # how many there are of each
    BANS,
    OWN_MASK,
    JOB_FIELDS,
) = map(tl.constexpr, range(14))
SCORE, COPY, GREEDY, DRAW, LIST = map(tl.constexpr, range(5))  # the kinds
# Registered parameters, in float64. Then, in words: the prompt, biased tokens, biases, a mask.
(
    SCALE,
    TOP_P,
    LOG_MIN_P,
    REPETITION,
    PRESENCE,
    FREQUENCY,
    PROMPT_TOKENS,
    BIASES,
    MASK,
    PARAM_FIELDS,
) = map(tl.constexpr, range(10))
# An answer, in float32, which holds any id: token or list's length, logit, peak, sum of weights.
ANSWER_FIELDS = tl.constexpr(4)

BLOCK = tl.constexpr(2048)
CHUNK = tl.constexpr(64)
_OPTIONS = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": False}
_ELEMENTS = 1 << 24  # of the rows that are worked on at once, which take 12 bytes for each
# What a loop takes at once. With four for each thread, no two threads update the same token.
_TILE = tl.constexpr(1024)
_WIDE_TILE = tl.constexpr(4096)
_BANNED = tl.constexpr(float("-inf"))
_LARGEST = tl.constexpr(3.4028234663852886e38)


class Chooser:
    """Launches the kernels, and keeps their working memory. They are compiled for the size of the
    vocabulary alone, so a model needs one variant of each."""

    def __init__(self, size: int) -> None:
        self._size, self._blocks = size, triton.cdiv(size, BLOCK.value)
        lanes = max(triton.next_power_of_2(self._blocks), 32)
        self._constants = {"SIZE": size, "BLOCKS": self._blocks, "LANES": lanes, **_OPTIONS}
        self._most = max(_ELEMENTS // (self._blocks * BLOCK.value), 1)
        self._work: list[torch.Tensor] = []

    def run(
        self,
        count: int,
        jobs: torch.Tensor,
        logits: torch.Tensor,
        tables: torch.Tensor,
        answers: torch.Tensor,
    ) -> None:
        self._make_room(min(count, self._most), logits.device)
        work = self._work
        for first in range(0, count, self._most):
            grid = min(self._most, count - first), self._blocks
            given = jobs, first, logits, logits.stride(0)
            summarise[grid](*given, work[0], answers, self._size, **_OPTIONS)
            edit[grid](*given, tables, *work[:4], **self._constants)
            choose[grid[:1]](*given, tables, *work, answers, **self._constants)

    def _make_room(self, slots: int, device: torch.device) -> None:
        """For sums, edited, peaks, heats, chunks, values and ids."""
        if self._work and slots <= len(self._work[0]):
            return
        slots, self._work = min(triton.next_power_of_2(slots), self._most), []
        blocks, real, whole = self._blocks, torch.float32, torch.int32
        tokens, chunks = blocks * BLOCK.value, blocks * BLOCK.value // CHUNK.value
        widths = 2 * blocks, tokens, chunks, 4 * blocks, chunks, tokens, tokens
        dtypes = real, real, real, real, whole, real, whole
        self._work = [
            torch.empty((slots, width), dtype=dtype, device=device)
            for width, dtype in zip(widths, dtypes, strict=True)
        ]


# An unknown stride also hides the rows' alignment, which would change the order of their sums.
_kernel = triton.jit(do_not_specialize=["first", "stride"])


@_kernel
def summarise(jobs, first, logits, stride, sums, answers, SIZE: tl.constexpr):
    """sums[slot, block] = the block's peak, and its sum of exp(logit - peak)."""
    slot, block = tl.program_id(0), tl.program_id(1)
    job = jobs + (first + slot) * JOB_FIELDS
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + tl.load(job + ROW) * stride + ids, ids < SIZE, _BANNED)
    peak = tl.max(x, 0)
    to = sums + (slot * tl.num_programs(1) + block) * 2
    tl.store(to, peak)
    tl.store(to + 1, tl.sum(tl.exp(x - tl.maximum(peak, -_LARGEST)), 0))  # NaN from NaN or +inf
    if tl.load(job + KIND) == COPY:
        tl.store(answers + tl.load(job + OUTPUT) + ids, x, ids < SIZE)


@_kernel
def edit(
    jobs, first, logits, stride, tables, sums, edited, peaks, heats,
    SIZE: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Writes a block's edited logits and its chunks' peaks. A draw with no top-k is raced here
    too: heats[slot, block] = the peak, the sum of weights, the best score, and its token."""
    slot, block = tl.program_id(0), tl.program_id(1)
    job = jobs + (first + slot) * JOB_FIELDS
    kind, params = tl.load(job + KIND), tables + tl.load(job + PARAMS)
    if kind >= GREEDY:
        row, own = logits + tl.load(job + ROW) * stride, edited + slot * (BLOCKS * BLOCK)
        chunks = block * (BLOCK // CHUNK) + tl.arange(0, BLOCK // CHUNK)
        ids = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        x = tl.load(row + ids, ids < SIZE, _BANNED)
        if tl.load(job + EDITED) != 0:
            shift = tl.full((), 0, tl.float32)
            if kind == LIST:  # a beam's edits are to its log-probabilities
                raw_peak, total = _total(sums + slot * (BLOCKS * 2), 2, 1.0, BLOCKS, LANES)
                shift = raw_peak + tl.log(total)
            tl.store(own + ids, x - shift)
            x = _apply_edits(jobs, job, params, row, shift, own, block, ids, SIZE)
        tl.store(own + ids, x)
        chunk_peaks = tl.max(x, 1)
        tl.store(peaks + slot * (BLOCKS * BLOCK // CHUNK) + chunks, chunk_peaks)
        peak, to = tl.max(chunk_peaks, 0), heats + (slot * BLOCKS + block) * 4
        tl.store(to, peak)
        if tl.load(job + COUNT) == 0:
            scores = (x - tl.maximum(peak, -_LARGEST)) * _setting(params, SCALE).to(tl.float32)
            tl.store(to + 1, tl.sum(tl.sum(tl.exp(scores), 1), 0))
            if kind == DRAW:
                scores += _gumbel_noise(job, ids)
            best = tl.max(tl.max(scores, 1), 0)
            tl.store(to + 2, best)
            winner = tl.min(tl.min(tl.where(scores == best, ids, SIZE), 1), 0)
            tl.store(to + 3, winner.to(tl.float32))


@_kernel
def choose(
    jobs, first, logits, stride, tables, sums, edited, peaks, heats, chunks, values, ids, answers,
    SIZE: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Writes a job's answer. `chunks`, `values` and `ids` are room for its shortlist."""
    slot = tl.program_id(0)
    job = jobs + (first + slot) * JOB_FIELDS
    row, kind = logits + tl.load(job + ROW) * stride, tl.load(job + KIND)
    params = tables + tl.load(job + PARAMS)
    width: tl.constexpr = BLOCKS * BLOCK
    edited, values, ids = edited + slot * width, values + slot * width, ids + slot * width
    peaks, chunks = peaks + slot * (width // CHUNK), chunks + slot * (width // CHUNK)
    heats += slot * (BLOCKS * 4)
    count, token = tl.load(job + COUNT).to(tl.int32), tl.load(job + TARGET).to(tl.int32)
    raw_peak, raw_total = _total(sums + slot * (BLOCKS * 2), 2, 1.0, BLOCKS, LANES)
    length = tl.full((), 0, tl.int32)

    if (kind >= GREEDY) & (raw_total > 0):  # not NaN
        scale, blocks = _setting(params, SCALE).to(tl.float32), tl.arange(0, LANES)
        block_peaks = tl.load(heats + blocks * 4, blocks < BLOCKS, _BANNED)
        peak = tl.max(block_peaks, 0)
        if peak > _BANNED:
            total, unsure = raw_total, count > 0
            if count > 0:
                # The peaks of k chunks are k tokens, so the top k all reach this.
                bar, token = _kth(peaks, width // CHUNK, count, 5), tl.full((), SIZE, tl.int32)
            else:
                total = _total(heats, 4, scale, BLOCKS, LANES)[1]
                scores = tl.load(heats + blocks * 4 + 2, blocks < BLOCKS, _BANNED)
                scores += (block_peaks - peak) * scale
                best = tl.min(tl.where(scores == tl.max(scores, 0), blocks, BLOCKS - 1), 0)
                token = tl.load(heats + best * 4 + 3).to(tl.int32)
                bar = tl.load(edited + token)
                too_light = (bar - peak) * scale < _setting(params, LOG_MIN_P).to(tl.float32)
                unsure = (kind == DRAW) & ((_setting(params, TOP_P) < 1) | too_light)
            if unsure:
                found = _shortlist(edited, peaks, bar, chunks, values, ids, width // CHUNK)
                if (count > 0) & (found > count):
                    bar = _kth(values, found, count, 8)
                if kind == LIST:
                    _write_list(
                        values, ids, found, bar, count, row, answers + tl.load(job + OUTPUT)
                    )
                    length = tl.minimum(found, count)
                else:
                    token = _draw(job, params, values, ids, found, bar, token, peak, total, SIZE)

    to = answers + (first + slot) * ANSWER_FIELDS
    tl.store(to, tl.where(kind == LIST, length, token).to(tl.float32))
    tl.store(to + 1, tl.load(row + token, (token >= 0) & (token < SIZE), float("nan")))
    tl.store(to + 2, raw_peak)
    tl.store(to + 3, raw_total)


@triton.jit
def _setting(params, FIELD: tl.constexpr):
    return tl.load(params.to(tl.pointer_type(tl.float64)) + FIELD)


@triton.jit
def _total(pairs, STRIDE: tl.constexpr, scale, BLOCKS: tl.constexpr, LANES: tl.constexpr):
    """A row's peak and sum of weights, from its blocks'."""
    blocks = tl.arange(0, LANES)
    peaks = tl.load(pairs + blocks * STRIDE, blocks < BLOCKS, _BANNED)
    sums = tl.load(pairs + blocks * STRIDE + 1, blocks < BLOCKS, 0.0)
    peak = tl.max(peaks, 0)
    return peak, tl.sum(sums * tl.exp((peaks - peak) * scale), 0)


# Edits. Each value stays finite, or is -inf for a ban.


@triton.jit
def _apply_edits(jobs, job, params, row, shift, own, block, ids, SIZE: tl.constexpr):
    """The block's values, after editing them in `own`. A barrier parts each edit from the last,
    since any thread may have any token."""
    prompt = params + 2 * PARAM_FIELDS
    prompt_count = _setting(params, PROMPT_TOKENS).to(tl.int32)
    biased, bias_count = prompt + prompt_count, _setting(params, BIASES).to(tl.int32)
    output = jobs.to(tl.pointer_type(tl.int32)) + tl.load(job + EDITS)
    output_count = tl.load(job + OUTPUT_TOKENS).to(tl.int32)
    bans, ban_count = output + 2 * output_count, tl.load(job + BANS).to(tl.int32)
    penalty = _setting(params, REPETITION).to(tl.float32)
    presence, frequency = _setting(params, PRESENCE), _setting(params, FREQUENCY)

    tl.debug_barrier()
    if penalty != 1:
        _penalise(prompt, prompt_count, block, row, shift, penalty, own)
        _penalise(output, output_count, block, row, shift, penalty, own)
    tl.debug_barrier()
    for start in range(0, bias_count, _TILE):
        at, tokens, here = _in_block(biased, start, bias_count, block)
        biases = tl.load(biased + bias_count + at, here, 0).to(tl.float32, bitcast=True)
        _add(own + tokens, biases, here)
    tl.debug_barrier()
    if (presence != 0) | (frequency != 0):
        for start in range(0, output_count, _TILE):
            at, tokens, here = _in_block(output, start, output_count, block)
            counts = tl.load(output + output_count + at, here, 0).to(tl.float64)
            _add(own + tokens, (-presence - counts * frequency).to(tl.float32), here)
    tl.debug_barrier()
    for start in range(0, ban_count, _TILE):
        at, tokens, here = _in_block(bans, start, ban_count, block)
        tl.store(own + tokens, _BANNED, here)
    tl.debug_barrier()

    words = tl.full(ids.shape, -1, tl.int32)
    if tl.load(job + OWN_MASK) != 0:
        words = tl.load(bans + ban_count + (ids >> 5), ids < SIZE, 0)
    elif _setting(params, MASK) != 0:
        words = tl.load(biased + 2 * bias_count + (ids >> 5), ids < SIZE, 0)
    return tl.where(((words >> (ids & 31)) & 1) != 0, tl.load(own + ids), _BANNED)


@triton.jit
def _in_block(listed, start, count, block):
    """A tile of a list of tokens: their places, their ids, and which are this block's."""
    at = start + tl.arange(0, _TILE)
    tokens = tl.load(listed + at, at < count, -1)
    return at, tokens, (tokens >= block * BLOCK) & (tokens < (block + 1) * BLOCK)


@triton.jit
def _penalise(listed, count, block, row, shift, penalty, own):
    """From the raw row, so that a token which is listed twice is penalised once."""
    for start in range(0, count, _TILE):
        _at, tokens, here = _in_block(listed, start, count, block)
        x = tl.load(row + tokens, here, 0.0) - shift
        divided = tl.div_rn(x, tl.broadcast_to(penalty, x.shape))  # `/` is approximate
        tl.store(
            own + tokens, _bounded(tl.where(x > 0, divided, x * penalty)), here & (x > _BANNED)
        )


@triton.jit
def _add(places, amounts, here):
    x = tl.load(places, here, 0.0)
    banned = (x == _BANNED) | (amounts == _BANNED)
    tl.store(places, tl.where(banned, _BANNED, _bounded(x + amounts)), here)


@triton.jit
def _bounded(x):
    return tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST)


# Shortlists. They are in order of id, and hold no banned token.


@triton.jit
def _kth(values, count, k, DIGITS: tl.constexpr):
    """The k-th highest value, or the lowest finite float if there are fewer. It finds a hexadecimal
    digit in each pass, so with fewer than 8 the result is a little low."""
    low = tl.full((), -0x7F800000, tl.int64)
    step = tl.full((), 1 << 28, tl.int64)
    for _digit in range(DIGITS):
        tries = low + tl.arange(0, 16) * step
        bars, reached = _float_at(tries), tl.full((16, _TILE), 0, tl.int32)
        for start in range(0, count, _TILE):
            at = start + tl.arange(0, _TILE)
            x = tl.load(values + at, at < count, _BANNED)
            reached += (x[None, :] >= bars[:, None]).to(tl.int32)
        low = tl.max(tl.where(tl.sum(reached, 1) >= k, tries, low), 0)
        step = step >> 4
    return _float_at(low)


@triton.jit
def _float_at(place):
    """Numbers the floats in ascending order, with 0.0 at 0."""
    bits = place.to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _shortlist(edited, peaks, bar, chunks, values, ids, CHUNKS: tl.constexpr):
    """Copies the tokens that reach a finite `bar`, and returns how many there are."""
    chunk_count = tl.full((), 0, tl.int32)
    for start in range(0, CHUNKS, _TILE):
        at = start + tl.arange(0, _TILE)
        reaches = tl.load(peaks + at, at < CHUNKS, _BANNED) >= bar
        places, chunk_count = _append(reaches, chunk_count)
        tl.store(chunks + places, at, reaches)
    tl.debug_barrier()
    count = tl.full((), 0, tl.int32)
    for start in range(0, chunk_count, _WIDE_TILE // CHUNK):
        lanes = tl.arange(0, _WIDE_TILE)
        which = start + lanes // CHUNK
        tokens = tl.load(chunks + which, which < chunk_count, 0) * CHUNK + lanes % CHUNK
        x = tl.load(edited + tokens, which < chunk_count, _BANNED)
        to, count = _append(x >= bar, count)
        tl.store(values + to, x, x >= bar)
        tl.store(ids + to, tokens, x >= bar)
    tl.debug_barrier()
    return count


@triton.jit
def _append(kept, length):
    """Where the kept go in a list of this length, and its new length."""
    ones = kept.to(tl.int32)
    return length + tl.cumsum(ones, 0) - 1, length + tl.sum(ones, 0)


@triton.jit
def _write_list(values, ids, count, cut, k, row, to):
    """to[k, 3] = id, value and raw logit of the top k, whose last has the value `cut`."""
    above = tl.full((), 0, tl.int32)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        above += tl.sum((tl.load(values + at, at < count, _BANNED) > cut).to(tl.int32), 0)
    front, back = tl.full((), 0, tl.int32), above  # ties go last, for as long as there is room
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        x, tokens = tl.load(values + at, at < count, _BANNED), tl.load(ids + at, at < count, 0)
        in_front, front = _append(x > cut, front)
        in_back, back = _append(x == cut, back)
        places = tl.where(x > cut, in_front, in_back)
        kept = (x >= cut) & (places < k)
        tl.store(to + places * 3, tokens.to(tl.float32), kept)
        tl.store(to + places * 3 + 1, x, kept)
        tl.store(to + places * 3 + 2, tl.load(row + tokens, kept, 0.0), kept)


# Draws.


@triton.jit
def _draw(job, params, values, ids, count, value, token, peak, total, SIZE: tl.constexpr):
    """The winner of the race, given the winner so far, or top-k's cut and SIZE for a token.

    Top-p without a sort: if a winner lies outside the nucleus, so does all that ranks after it, so
    those before it race again. Noise belongs to tokens, so the result is exact.
    """
    scale, top_p = _setting(params, SCALE).to(tl.float32), _setting(params, TOP_P)
    least = _setting(params, LOG_MIN_P).to(tl.float32)
    unsure = count > 0
    while unsure:
        weights = tl.full((_TILE,), 0, tl.float32)
        for start in range(0, count, _TILE):
            _at, _tokens, logs = _before(values, ids, start, count, value, token, peak, scale)
            weights += tl.exp(logs)
        mass = tl.sum(weights, 0)
        total = tl.where(token == SIZE, mass, total)
        outside = (top_p < 1) & (mass.to(tl.float64) >= top_p * total.to(tl.float64))
        unsure = (token == SIZE) | outside | ((value - peak) * scale < least)
        if unsure:
            best, places = tl.full((_TILE,), _BANNED, tl.float32), tl.full((_TILE,), 0, tl.int32)
            for start in range(0, count, _TILE):
                at, tokens, scores = _before(values, ids, start, count, value, token, peak, scale)
                scores = tl.where(scores < least, _BANNED, scores + _gumbel_noise(job, tokens))
                best, places = tl.maximum(best, scores), tl.where(scores > best, at, places)
            highest = tl.max(best, 0)
            unsure = highest > _BANNED  # else nothing ranks before the winner
            if unsure:
                place = tl.min(tl.where(best == highest, places, count), 0)
                value, token = tl.load(values + place), tl.load(ids + place)
    return token


@triton.jit
def _before(values, ids, start, count, value, token, peak, scale):
    """A tile's places, ids and log-weights, with -inf for all that do not rank before a token."""
    at = start + tl.arange(0, _TILE)
    x, tokens = tl.load(values + at, at < count, _BANNED), tl.load(ids + at, at < count, 0)
    before = (x > value) | ((x == value) & (tokens < token))
    return at, tokens, tl.where(before, (x - peak) * scale, _BANNED)


@triton.jit
def _gumbel_noise(job, ids):
    """-log(-log(1 - u)), to float32's precision at both ends of u's 52 bits."""
    key = _mix(tl.load(job + SEED).to(tl.uint64, bitcast=True), tl.load(job + STEP))
    bits = (_mix(key, ids) >> 12).to(tl.int64, bitcast=True)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-52
    rest = ((bits ^ (2**52 - 1)).to(tl.float32) + 0.5) * 2.0**-52
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(rest)))


@triton.jit
def _mix(state, number):
    """SplitMix64's output `number` + 1 from `state`."""
    z = state + (number + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)

#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "ranking.h"

namespace umbel {
namespace {

// One thread's working memory.
struct Workspace {
  float *edited, *weights;  // [vocabulary]
  int* ids;                 // likewise
  float* ranking;
};

// SplitMix64's output number `index` + 1 from `state`.
uint64_t mix(uint64_t state, int index) {
  uint64_t z = state + (index + uint64_t{1}) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// In (0, 1).
double uniform(uint64_t key, int id) {
  return (static_cast<int64_t>(mix(key, id) >> 12) + 0.5) * 0x1p-52;
}

bool counts_matter(const SamplingParams& params) {
  return params.presence_penalty != 0 || params.frequency_penalty != 0;
}

bool has_edits(const SamplingParams& params, const Edits& edits) {
  return params.repetition_penalty != 1 || !params.logit_bias.empty() || params.allowed ||
         (counts_matter(params) && !edits.tokens.empty()) || !edits.banned.empty() || edits.allowed;
}

// Writes `logits` - `shift` to `x`, with the penalties, biases and mask.
const float* edit(const float* logits, float shift, const SamplingParams& params,
                  const Edits& edits, float* x) {
  // Every value is kept finite, or -inf for a ban, so that no later step meets a NaN.
  const auto bounded = [](float value) { return std::clamp(value, -FLT_MAX, FLT_MAX); };
  const auto penalise = [&, penalty = params.repetition_penalty](int id) {
    const float value = logits[id] - shift;
    if (value != -INFINITY) x[id] = bounded(value > 0 ? value / penalty : value * penalty);
  };
  const auto add = [&](int id, float bias) {
    x[id] = bias == -INFINITY || x[id] == -INFINITY ? -INFINITY : bounded(x[id] + bias);
  };
  const int size = params.vocabulary;
  for (int id = 0; id < size; id++) x[id] = logits[id] - shift;
  if (params.repetition_penalty != 1) {
    for (int id : params.prompt_tokens) penalise(id);
    for (int id : edits.tokens) penalise(id);
  }
  for (const auto& [id, bias] : params.logit_bias) add(id, bias);
  for (size_t i = 0; i < edits.tokens.size() && counts_matter(params); i++) {
    add(edits.tokens[i], -params.presence_penalty - edits.counts[i] * params.frequency_penalty);
  }
  for (int id : edits.banned) x[id] = -INFINITY;
  const Mask& allowed = edits.allowed ? edits.allowed : params.allowed;
  for (int first = 0; first < size && allowed; first += 8) {
    const uint8_t bits = (*allowed)[first / 8];
    for (int i = 0; i < std::min(8, size - first) && bits != 0xff; i++) {
      x[first + i] = bits >> i & 1 ? x[first + i] : -INFINITY;
    }
  }
  return x;
}

// Gumbel-max, as a race: the token with the least exponential noise over weight wins. The noise
// -log(1 - u) is at least u, which rules out nearly every token without taking a logarithm.
int race(const int* ids, const float* weights, int count, uint64_t key, double min_p) {
  int winner = 0;
  double best = DBL_MAX;
  for (int i = 0; i < count; i++) {
    const double u = uniform(key, ids[i]);
    if (u >= best * weights[i] || weights[i] < min_p) continue;
    const double time = -std::log1p(-u) / weights[i];
    if (time < best) best = time, winner = i;
  }
  return ids[winner];
}

int draw(const Kernels& kernels, const Ranking& row, const SamplingParams& params, uint64_t key,
         Workspace work) {
  const float peak = row.peak();
  if (peak == -INFINITY) return -1;
  if (params.temperature == 0) return row.first();

  int count = 0;
  const float* candidates = row.x;
  if (params.top_k > 0 && params.top_k < row.size) {
    row.find_top(params.top_k, work.ids);
    // A mask may leave fewer than top_k tokens, and all the banned ones would tie with the last.
    const float bar = std::max(row.x[work.ids[params.top_k - 1]], -FLT_MAX);
    row.for_reaching(bar, [&](int id) { work.weights[count] = row.x[id], work.ids[count++] = id; });
    candidates = work.weights;
  } else {
    std::iota(work.ids, work.ids + (count = row.size), 0);
  }
  const float scale = std::clamp<double>(1 / params.temperature, FLT_MIN, FLT_MAX);
  const double total = kernels.exponentiate(candidates, peak, scale, work.weights, count);

  // Top-p without a sort. If the winner lies outside the nucleus, so does everything ranked after
  // it: race again among those before it. Noise belongs to tokens, so the result is exact.
  while (true) {
    const int winner = race(work.ids, work.weights, count, key, params.min_p);
    if (params.top_p >= 1) return winner;
    int kept = 0;
    double mass = 0;
    for (int i = 0; i < count; i++) {
      if (!row.before()(work.ids[i], winner)) continue;
      mass += work.weights[i];
      work.weights[kept] = work.weights[i];
      work.ids[kept++] = work.ids[i];
    }
    if (kept == 0 || mass < params.top_p * total) return winner;
    count = kept;
  }
}

// Fills in entry `i` of each column.
void answer(const Kernels& kernels, Rows logits, const SamplingBatch& batch, int i, Workspace work,
            SamplerOutput& out) {
  const SamplingParams& params = *batch.params[i];
  const float* x = logits[batch.rows[i]];
  const int size = params.vocabulary;
  const Ranking raw(kernels, x, size, work.ranking);
  const float peak = raw.peak();
  const double normaliser = peak + std::log(kernels.exponentiate(x, peak, 1, nullptr, size));
  out.log_normalisers[i] = normaliser;
  if (!std::isfinite(normaliser)) return;  // the row holds NaN or +inf
  if (params.top_logprobs > 0) raw.sort_top(params.top_logprobs, work.ids);
  for (int* id = work.ids; id < work.ids + params.top_logprobs; id++) {
    out.top[i].emplace_back(*id, x[*id] - normaliser);
  }
  int& token = out.tokens[i];
  if (token < 0 && !params.keep_row) {
    const float shift = params.candidates > 0 ? normaliser : 0;
    const bool is_edited = has_edits(params, batch.edits[i]);
    const Ranking row = is_edited
                            ? Ranking(kernels, edit(x, shift, params, batch.edits[i], work.edited),
                                      size, work.ranking)
                            : raw;
    if (params.candidates > 0) {
      row.sort_top(params.candidates, work.ids);
    } else {
      token = draw(kernels, row, params, mix(batch.seeds[i], batch.steps[i]), work);
    }
    for (int* id = work.ids; id < work.ids + params.candidates && row.x[*id] != -INFINITY; id++) {
      const float value = is_edited ? row.x[*id] : x[*id] - shift;
      out.candidates[i].emplace_back(*id, value, x[*id] - normaliser);
    }
  }
  if (token >= 0) out.logprobs[i] = x[token] - normaliser;
}

void check_ids(const std::vector<int>& ids, int size) {
  for (int id : ids) require(id >= 0 && id < size, "unknown token id");
}

void check_mask(const Mask& mask, int size) {
  require(!mask || mask->size() >= divide_up(size, 8), "the mask is short");
}

}  // namespace

void SamplingParams::check() const {
  const int size = checked_size(vocabulary);
  require(top_logprobs >= 0 && top_logprobs <= size, "top_logprobs is outside the vocabulary");
  require(candidates >= 0 && candidates <= size, "candidates is outside the vocabulary");
  require(temperature >= 0 && top_k >= 0 && top_p > 0 && min_p <= 1,
          "a sampling setting is out of range");
  require(repetition_penalty > 0 && repetition_penalty <= FLT_MAX &&
              std::abs(presence_penalty) + std::abs(frequency_penalty) <= 1e20,
          "a penalty is out of range");
  check_ids(prompt_tokens, size);
  check_mask(allowed, size);
  for (const auto& [id, bias] : logit_bias) {
    require(id >= 0 && id < size, "unknown token id");
    require(!std::isnan(bias), "a bias is NaN");
  }
}

SamplerOutput sample(Cpu& cpu, Rows logits, const SamplingBatch& batch) {
  const size_t count = batch.rows.size();
  for (size_t size : {batch.params.size(), batch.seeds.size(), batch.steps.size(),
                      batch.targets.size(), batch.edits.size()}) {
    require(size == count, "the columns differ in length");
  }
  SamplerOutput out{
      batch.targets, std::vector<double>(count, NAN), std::vector<double>(count), {}, {}};
  out.top.resize(count);
  out.candidates.resize(count);
  for (size_t i = 0; i < count; i++) {
    require(batch.params[i] != nullptr, "a request has no params");
    const Edits& edits = batch.edits[i];
    const int size = batch.params[i]->vocabulary;
    require(static_cast<size_t>(size) <= logits.stride, "the logits are too narrow");
    require(batch.rows[i] >= 0 && batch.rows[i] < logits.count, "a row is outside the logits");
    require(batch.targets[i] >= -1 && batch.targets[i] < size, "unknown token id");
    require(edits.counts.size() == edits.tokens.size(), "each token needs a count");
    check_ids(edits.tokens, size);
    check_ids(edits.banned, size);
    check_mask(edits.allowed, size);
    out.top[i].reserve(batch.params[i]->top_logprobs);  // a task must not allocate
    out.candidates[i].reserve(batch.params[i]->candidates);
  }
  const size_t stride = round_up(logits.stride, kMaxLanes);
  const size_t floats = 3 * stride + round_up(Ranking::scratch_for(stride), kMaxLanes);
  float* scratch = cpu.scratch.reserve(floats * cpu.pool().size());
  cpu.pool().run(count, [&](int task, int thread) {
    float* mine = scratch + floats * thread;
    const Workspace work{mine, mine + stride, reinterpret_cast<int*>(mine + 2 * stride),
                         mine + 3 * stride};
    answer(cpu.kernels, logits, batch, task, work, out);
  });
  return out;
}

}  // namespace umbel

#include "choose.h"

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

// Uniform in (0, 1): SplitMix64's output number `id` + 1 from the state `key`.
double uniform(uint64_t key, int id) {
  uint64_t z = key + (id + uint64_t{1}) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return (static_cast<int64_t>((z ^ (z >> 31)) >> 12) + 0.5) * 0x1p-52;
}

bool edits(const Draw& draw) {
  return !draw.penalised.empty() || !draw.bias.empty() || draw.allowed;
}

// Applies the draw's edits to `logits` - `shift`.
const float* edit(const float* logits, int size, float shift, const Draw& draw, float* x) {
  // Every value is kept finite, or -inf for a ban, so that no later step meets a NaN.
  const auto bounded = [](float value) { return std::clamp(value, -FLT_MAX, FLT_MAX); };
  for (int id = 0; id < size; id++) x[id] = logits[id] - shift;
  for (int id : draw.penalised) {
    const float value = logits[id] - shift;
    if (value != -INFINITY)
      x[id] = bounded(value > 0 ? value / draw.penalty : value * draw.penalty);
  }
  for (const auto& [id, bias] : draw.bias) {
    x[id] = bias == -INFINITY || x[id] == -INFINITY ? -INFINITY : bounded(x[id] + bias);
  }
  for (int first = 0; first < size && draw.allowed; first += 8) {
    const uint8_t bits = (*draw.allowed)[first / 8];
    for (int i = 0; i < std::min(8, size - first) && bits != 0xff; i++) {
      x[first + i] = bits >> i & 1 ? x[first + i] : -INFINITY;
    }
  }
  return x;
}

// Gumbel-max, as a race: the token with the least exponential noise over weight wins. The noise
// -log(1 - u) is at least u, which rules out nearly every token without taking a logarithm.
int race(const int* ids, const float* weights, int count, const Draw& draw) {
  int winner = 0;
  double best = DBL_MAX;
  for (int i = 0; i < count; i++) {
    const double u = uniform(draw.key, ids[i]);
    if (u >= best * weights[i] || weights[i] < draw.min_p) continue;
    const double time = -std::log1p(-u) / weights[i];
    if (time < best) best = time, winner = i;
  }
  return ids[winner];
}

int sample(const Kernels& kernels, const Ranking& row, const Draw& draw, Workspace work) {
  const float peak = row.peak();
  if (peak == -INFINITY) return -1;
  if (draw.temperature == 0) return row.first();

  int count = 0;
  const float* candidates = row.x;
  if (draw.top_k > 0 && draw.top_k < row.size) {
    row.find_top(draw.top_k, work.ids);
    row.for_reaching(row.x[work.ids[draw.top_k - 1]],
                     [&](int id) { work.weights[count] = row.x[id], work.ids[count++] = id; });
    candidates = work.weights;
  } else {
    std::iota(work.ids, work.ids + (count = row.size), 0);
  }
  const float scale = std::clamp<double>(1 / draw.temperature, FLT_MIN, FLT_MAX);
  const double total = kernels.exponentiate(candidates, peak, scale, work.weights, count);

  // Top-p without a sort. If the winner lies outside the nucleus, so does everything ranked after
  // it: race again among those before it. Noise belongs to tokens, so the result is exact.
  while (true) {
    const int winner = race(work.ids, work.weights, count, draw);
    if (draw.top_p >= 1) return winner;
    int kept = 0;
    double mass = 0;
    for (int i = 0; i < count; i++) {
      if (!row.before()(work.ids[i], winner)) continue;
      mass += work.weights[i];
      work.weights[kept] = work.weights[i];
      work.ids[kept++] = work.ids[i];
    }
    if (kept == 0 || mass < draw.top_p * total) return winner;
    count = kept;
  }
}

void answer(const Kernels& kernels, const float* x, int size, const Query& query, Workspace work,
            Choice& choice) {
  const Ranking raw(kernels, x, size, work.ranking);
  const float peak = raw.peak();
  choice.log_normaliser = peak + std::log(kernels.exponentiate(x, peak, 1, nullptr, size));
  if (!std::isfinite(choice.log_normaliser)) return;  // the row holds NaN or +inf
  if (query.top > 0) {
    raw.sort_top(query.top, work.ids);
    std::copy_n(work.ids, query.top, choice.top.begin());
  }
  if (!query.draw) return;
  const Draw& draw = *query.draw;
  const float shift = query.ranked > 0 ? choice.log_normaliser : 0;
  const Ranking row =
      edits(draw) ? Ranking(kernels, edit(x, size, shift, draw, work.edited), size, work.ranking)
                  : raw;
  if (query.ranked == 0) {
    choice.token = sample(kernels, row, draw, work);
    return;
  }
  row.sort_top(query.ranked, work.ids);
  for (int* id = work.ids; id < work.ids + query.ranked && row.x[*id] != -INFINITY; id++) {
    const float value = edits(draw) ? row.x[*id] : x[*id] - shift;
    choice.ranked.emplace_back(*id, value, x[*id] - choice.log_normaliser);
  }
}

void check(const Query& query, int rows, int size) {
  require(query.row >= 0 && query.row < rows, "a row is outside the logits");
  require(query.top >= 0 && query.top <= size, "top is outside the vocabulary");
  require(query.ranked >= 0 && query.ranked <= size, "ranked is outside the vocabulary");
  if (!query.draw) return;
  const Draw& draw = *query.draw;
  require(draw.temperature >= 0 && draw.top_k >= 0 && draw.top_p > 0 && draw.min_p <= 1,
          "a sampling setting is out of range");
  require(draw.penalty > 0 && draw.penalty <= FLT_MAX, "the penalty must be positive and finite");
  require(!draw.allowed || draw.allowed->size() >= divide_up(size, 8), "the mask is short");
  for (int id : draw.penalised) require(id >= 0 && id < size, "unknown token id");
  for (const auto& [id, bias] : draw.bias) {
    require(id >= 0 && id < size, "unknown token id");
    require(!std::isnan(bias), "a bias is NaN");
  }
}

}  // namespace

std::vector<Choice> choose(Cpu& cpu, Rows logits, int size, const std::vector<Query>& queries) {
  std::vector<Choice> choices(queries.size());
  for (size_t i = 0; i < queries.size(); i++) {
    check(queries[i], logits.count, size);
    choices[i].top.resize(queries[i].top);
    choices[i].ranked.reserve(queries[i].ranked);  // a task must not allocate
  }
  const size_t stride = round_up(checked_size(size), kMaxLanes);
  const size_t floats = 3 * stride + round_up(Ranking::scratch_for(size), kMaxLanes);
  float* scratch = cpu.scratch.reserve(floats * cpu.pool().size());
  cpu.pool().run(queries.size(), [&](int task, int thread) {
    float* mine = scratch + floats * thread;
    const Workspace work{mine, mine + stride, reinterpret_cast<int*>(mine + 2 * stride),
                         mine + 3 * stride};
    answer(cpu.kernels, logits[queries[task].row], size, queries[task], work, choices[task]);
  });
  return choices;
}

}  // namespace umbel

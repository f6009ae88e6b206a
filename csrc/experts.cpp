#include "experts.h"

#include <cmath>
#include <cstring>
#include <utility>

namespace umbel {

Experts::Experts(Activation activation, int top_k, bool renormalise)
    : activation_(activation), top_k_(checked_size(top_k)), renormalise_(renormalise) {}

void Experts::add(std::shared_ptr<Matrix> up, const Vector& up_bias, std::shared_ptr<Matrix> down,
                  const Vector& down_bias, float scale) {
  require(up && down && up->gated && !down->gated && up->width() == down->inputs &&
              down->outputs == up->inputs && up->cpu == down->cpu,
          "an expert's matrices do not fit together");
  const auto alike = [](const Matrix& a, const Matrix& b) {
    return a.cpu == b.cpu && a.outputs == b.outputs && a.inputs == b.inputs && a.dtype == b.dtype;
  };
  require(experts_.empty() || (alike(*up, *experts_[0].up) && alike(*down, *experts_[0].down)),
          "the experts differ in shape");
  experts_.push_back({up, down, up_bias.empty() ? Vector() : up->arrange(up_bias),
                      down_bias.empty() ? Vector() : down->arrange(down_bias), scale});
}

void Experts::check(const Cpu& cpu, int width, int count) const {
  require(experts_.size() == static_cast<size_t>(count) && count >= top_k_,
          "the number of experts is wrong");
  require(experts_[0].up->cpu.get() == &cpu, "the matrix belongs to another Cpu");
  require(experts_[0].up->inputs == width, "an operand has the wrong width");
}

// Best first, and the lower number wins a tie. Logits that are NaN make the weights NaN.
void Experts::route(const float* logits, Choice* chosen) const {
  const int count = experts_.size();
  for (int expert = 0; expert < count; expert++) {
    int place = std::min(expert, top_k_);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1].expert]; place--) {
      if (place < top_k_) chosen[place] = chosen[place - 1];
    }
    if (place < top_k_) chosen[place].expert = expert;
  }
  const float peak = logits[chosen[0].expert];
  float total = 0;
  for (int i = 0; i < (renormalise_ ? top_k_ : count); i++) {
    total += std::exp(logits[renormalise_ ? chosen[i].expert : i] - peak);
  }
  for (Choice* each = chosen; each < chosen + top_k_; each++) {
    each->weight = std::exp(logits[each->expert] - peak) / total * experts_[each->expert].scale;
  }
}

void Experts::apply(Rows x, Rows logits, const Matrix* next, Scratch& work, Rows out) const {
  Cpu& cpu = *experts_[0].up->cpu;
  const int width = experts_[0].up->inputs, count = checked_size(checked_product(x.count, top_k_));
  std::vector<Choice> choices(count);  // [rows][top_k]
  cpu.for_rows(x.count, 16 * experts_.size(),
               [&](int row) { route(logits[row], &choices[row * top_k_]); });

  // A counting sort gives each expert a run of rows.
  std::vector<int> ends(experts_.size()), places(count), sources(count);
  for (const Choice& choice : choices) ends[choice.expert]++;
  std::vector<Matrix::Part> ups, downs;
  const auto or_null = [](const Vector& bias) { return bias.empty() ? nullptr : bias.data(); };
  for (int index = 0, first = 0; index < static_cast<int>(experts_.size()); index++) {
    const Expert& expert = experts_[index];
    const int rows = std::exchange(ends[index], first);
    if (rows == 0) continue;
    ups.push_back({expert.up.get(), or_null(expert.up_bias), first, rows});
    downs.push_back({expert.down.get(), or_null(expert.down_bias), first, rows});
    first += rows;
  }
  for (int i = 0; i < count; i++) sources[places[i] = ends[choices[i].expert]++] = i / top_k_;

  const size_t inner_stride = Rows::stride_for(experts_[0].up->width());
  const size_t outer_stride = Rows::stride_for(width);
  require(count * std::max(inner_stride, outer_stride) >> 31 == 0, "the batch is too large");
  float* memory = work.reserve(count * (inner_stride + outer_stride));
  const Rows inner{memory, inner_stride, count};
  const Rows outer{memory + count * inner_stride, outer_stride, count};
  Matrix::apply(ups, x, sources.data(), {nullptr, Finish::kGate, activation_, downs[0].matrix},
                inner);
  Matrix::apply(downs, inner, nullptr, {nullptr, Finish::kKeep, activation_, next}, outer);

  cpu.for_rows(x.count, width * top_k_, [&](int row) {
    memset(out[row], 0, width * sizeof(float));
    for (int i = row * top_k_; i < (row + 1) * top_k_; i++) {
      cpu.kernels.accumulate(outer[places[i]], choices[i].weight, out[row], width);
    }
  });
}

}  // namespace umbel

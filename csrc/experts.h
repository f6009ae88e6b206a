// A mixture of experts: route, group the rows by expert, multiply, and add in a fixed order.
#pragma once

#include "matrix.h"

namespace umbel {

class Experts {
 public:
  using Vector = std::vector<float>;
  // A row takes the `top_k` with the highest logits. Their weights are a softmax over those if
  // `renormalise`, or else over all.
  Experts(Activation activation, int top_k, bool renormalise);

  // The next expert. `up` is gated, and a bias may be empty. Its weight is multiplied by `scale`.
  void add(std::shared_ptr<Matrix> up, const Vector& up_bias, std::shared_ptr<Matrix> down,
           const Vector& down_bias, float scale);

  void check(const Cpu& cpu, int width, int count) const;

  // `work` keeps the rows between the two products.
  void apply(Rows x, Rows logits, const Matrix* next, Scratch& work, Rows out) const;

 private:
  struct Expert {
    std::shared_ptr<Matrix> up, down;
    Vector up_bias, down_bias;
    float scale;
  };
  struct Choice {
    int expert;
    float weight;
  };

  void route(const float* logits, Choice* chosen) const;

  Activation activation_;
  int top_k_;
  bool renormalise_;
  std::vector<Expert> experts_;
};

}  // namespace umbel

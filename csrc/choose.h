// Token choice for a batch of logits. protocols.py gives the meaning of each field.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cpu.h"

namespace umbel {

struct Draw {
  uint64_t key;
  double temperature, top_p, min_p;
  int top_k;
  std::vector<int> penalised;
  float penalty;
  std::vector<std::pair<int, float>> bias;
  std::optional<std::string> allowed;  // a bit for each token
};

struct Query {
  int row, top, ranked;
  std::optional<Draw> draw;
};

struct Choice {
  int token = -1;  // if nothing was drawn
  double log_normaliser = 0;
  std::vector<int> top;
  std::vector<std::tuple<int, float, double>> ranked;  // token, edited and raw log-probability
};

std::vector<Choice> choose(Cpu& cpu, Rows logits, int vocabulary,
                           const std::vector<Query>& queries);

}  // namespace umbel

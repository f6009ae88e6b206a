// Token choice for a batch of logits. protocols.py gives the meaning of each field.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cpu.h"

namespace umbel {

using Mask = std::optional<std::string>;  // a bit for each token

struct SamplingParams {
  // Once, so that no step need look at them again.
  void check() const;

  int vocabulary;
  double temperature, top_p, min_p;
  int top_k;
  float repetition_penalty;
  std::vector<int> prompt_tokens;
  double presence_penalty, frequency_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  Mask allowed;
  int top_logprobs, candidates;
  bool keep_row;
};

struct Edits {
  std::vector<int> tokens, counts, banned;
  Mask allowed;
};

struct SamplingBatch {
  std::vector<int> rows;
  std::vector<std::shared_ptr<const SamplingParams>> params;
  std::vector<uint64_t> seeds;
  std::vector<int> steps, targets;
  std::vector<Edits> edits;
};

struct SamplerOutput {
  std::vector<int> tokens;
  std::vector<double> logprobs, log_normalisers;
  std::vector<std::vector<std::pair<int, double>>> top;
  std::vector<std::vector<std::tuple<int, float, double>>> candidates;
};

SamplerOutput sample(Cpu& cpu, Rows logits, const SamplingBatch& batch);

}  // namespace umbel

// One transformer layer with every kernel in it, for builds that Python cannot load.
//
// Prints a line for each instruction set, dtype and result: its name, then its numbers.
// Given the folder that tests/support/blocks.py fills, it multiplies GGML's blocks too.
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>

#include "kernels/halves.h"
#include "program.h"
#include "sampler.h"

using namespace umbel;

constexpr int kTokens = 70, kWidth = 77, kHead = 22, kInner = 131;

class Layer {
 public:
  Layer(const char* isa, Dtype dtype, int threads)
      : dtype_(dtype),
        cpu_(std::make_shared<Cpu>(isa, threads)),
        program_(cpu_, std::make_shared<KvCache>(KvLayout(*cpu_, {{1, kHead}}, cache_dtype()), 6)) {
    // Whole numbers, with 127 in every group: 8 bits hold them as well as 16.
    std::vector<float> inputs(kTokens * kWidth);
    for (size_t i = 0; i < inputs.size(); i++) {
      inputs[i] = i % kWidth % 32 ? static_cast<int>(random_() % 255) - 127 : 127;
    }
    const auto table = std::make_shared<Matrix>(cpu_, kTokens, kWidth, Dtype::kFloat32, false);
    table->fill(0, kTokens, inputs.data(), Dtype::kFloat32);

    const View x = fresh(kWidth), normed = fresh(kWidth), turns = fresh(kHead);
    const View q = fresh(3 * kHead), attended = fresh(3 * kHead);
    program_.embed(id(x), table, false);
    product = linear(x, kInner);
    program_.norm(id(normed), x, Vector(kWidth, 1), Vector(kWidth, 0.1f), 1e-5f, true);
    const int qkv = id(linear(normed, 5 * kHead));
    program_.turns(id(turns), Vector(kHead / 2, 0.3f), 1);
    program_.rotary(id(q), {qkv, 0, 3 * kHead}, turns, kHead);
    program_.store({qkv, 3 * kHead, kHead}, {qkv, 4 * kHead, kHead}, 0);
    program_.attention(id(attended), q, 0, 0.3f, Sees::kPast, 50, {}, 0, {});
    const View y = linear(attended, kWidth, id(normed));
    logits = linear(linear(y, kInner, {}, Activation::kSilu), kInner);

    // The other kinds of block, in one chain.
    const auto states = std::make_shared<StateCache>(4096, 2);
    const View convolved = fresh(kWidth), recalled = fresh(kWidth - 2 * 9 - 1);
    const View capped = fresh(3 * kHead), mixed = fresh(kWidth), gated = fresh(kInner);
    program_.convolve(id(convolved), normed, {kWidth, weights(4 * kWidth), {}, true}, states, 0);
    program_.delta_rule(id(recalled), {id(convolved), 0, kWidth - 1}, {qkv, 0, 2}, {qkv, 2, 2},
                        {1, 9, 29, weights(2), weights(2), false}, states, 256);
    program_.attention(id(capped), q, 0, 0.3f, Sees::kPast, 50, {}, 1.5f, weights(3));
    Experts experts(Activation::kClampedSilu, 2, true);
    for (int expert = 0; expert < 4; expert++) {
      const auto up = matrix(2 * kHead, kWidth, true);
      experts.add(up, Vector(2 * kHead, 0.1f), matrix(kWidth, kHead, false), {}, 1);
    }
    const View routes = linear(normed, 4);
    program_.experts(id(mixed), normed, routes, experts);
    const View sum = linear(capped, kInner, id(linear(mixed, kInner)));
    program_.multiply(id(gated), linear(recalled, kInner), sum, Activation::kSigmoid);
    program_.cap(id(blocks = fresh(kInner)), gated, 2);
  }

  // [kTokens][kInner], computed `chunk` tokens at a time.
  std::vector<float> run(View output, int chunk) {
    const size_t stride = Rows::stride_for(kInner);
    std::vector<float> padded(kTokens * stride), result;
    for (int start = 0; start < kTokens; start += chunk) {
      std::vector<int> tokens(std::min(chunk, kTokens - start));
      std::iota(tokens.begin(), tokens.end(), start);
      // Each chunk moves to other pages, as a branch does when it is forked.
      const int to = start / chunk % 2 * 3, from = 3 - to;
      const int count = tokens.size();
      const PageTables tables{{start + count}, {to, to + 1, to + 2}, {0, 3}};
      const std::vector<int> copies{from, to, from + 1, to + 1, from + 2, to + 2};
      StateSlots slots{{start ? from % 2 : -1}, std::vector<int>(count, -1)};
      slots.writes.back() = to % 2;
      program_.run({tokens, {0, count}, tables, {}, {}, copies, slots}, id(output),
                   {&padded[start * stride], stride, kTokens - start});
    }
    for (auto row = padded.begin(); row < padded.end(); row += stride) {
      result.insert(result.end(), row, row + kInner);
    }
    return result;
  }

  std::vector<float> draws() {
    std::vector<float> rows(20 * 1000), tokens;
    for (float& logit : rows) logit = weight() * 30;
    for (int row = 0; row < 20; row++) {
      const auto params = std::make_shared<SamplingParams>(
          SamplingParams{1000, row % 2 * 0.9, 0.9, 0, 40, 1, {}, 0, 0, {}, {}, 1, 0, false});
      const SamplingBatch batch{{row}, {params}, {7}, {0}, {-1}, {Edits{}}};
      const SamplerOutput out = sample(*cpu_, {rows.data(), 1000, 20}, batch);
      tokens.insert(tokens.end(), {1.f * out.tokens[0], 1.f * out.top[0][0].first});
    }
    return tokens;
  }

  View product, logits, blocks;

 private:
  static int id(View view) { return std::get<0>(view); }
  View fresh(int width) { return {program_.buffer(width, false), 0, width}; }
  float weight() { return (random_() % 2001) * 2e-4f - 0.2f; }
  Dtype cache_dtype() const { return dtype_ == Dtype::kBfloat16 ? dtype_ : Dtype::kFloat32; }

  Vector weights(int count) {
    Vector values(count);
    for (float& value : values) value = 5 * weight();
    return values;
  }

  std::shared_ptr<Matrix> matrix(int outputs, int inputs, bool gated) {
    const auto matrix = std::make_shared<Matrix>(cpu_, outputs, inputs, dtype_, gated);
    std::vector<float> floats(outputs * inputs);
    std::vector<uint16_t> halves;
    for (float& value : floats) {
      value = weight();
      const uint16_t float16 = (random_() & 0x8000) | random_() % 0x3400;  // under a quarter
      halves.push_back(dtype_ == Dtype::kFloat16 ? float16 : to_bfloat16(value));
    }
    if (dtype_ == Dtype::kBfloat16 || dtype_ == Dtype::kFloat16) {
      matrix->fill(0, outputs, halves.data(), dtype_);
    } else {
      matrix->fill(0, outputs, floats.data(), Dtype::kFloat32);
    }
    return matrix;
  }

  View linear(View x, int width, std::optional<int> residual = {},
              std::optional<Activation> gate = {}) {
    const int outputs = width * (gate ? 2 : 1);
    const View out = fresh(width);
    program_.linear(id(out), x, matrix(outputs, std::get<2>(x), gate.has_value()),
                    Vector(outputs, 0.25f), residual, gate);
    return out;
  }

  std::mt19937 random_;
  const Dtype dtype_;
  const std::shared_ptr<Cpu> cpu_;
  Program program_;
};

void print(const Kernels& kernels, const char* dtype, const char* name,
           const std::vector<float>& values) {
  printf("%s %s %s", kernels.name, dtype, name);
  for (float value : values) printf(" %.9g", value);
  puts("");
}

// A product with GGML's blocks. The files have the rows of x, and the blocks of each type.
void print_blocks(const Kernels& kernels, const std::string& folder, const char* name,
                  Dtype dtype) {
  constexpr int kInputs = 768, kRows = 23;
  const auto cpu = std::make_shared<Cpu>(kernels.name, 3);
  Matrix matrix(cpu, kInner, kInputs, dtype, false);
  std::vector<char> blocks(kInner * matrix.source_bytes(dtype));
  std::vector<float> x(kRows * kInputs), weights(kInputs);
  std::ifstream(folder + "/" + name).read(blocks.data(), blocks.size());
  std::ifstream(folder + "/x").read(reinterpret_cast<char*>(x.data()), x.size() * sizeof(float));
  // Two threads, whose rows meet inside a vector.
  cpu->pool().run(2, [&](int half, int) {
    const int first = half * 61, count = half ? kInner - 61 : 61;
    matrix.fill(first, count, &blocks[first * matrix.source_bytes(dtype)], dtype);
  });
  matrix.unpack(62, weights.data());
  print(kernels, name, "weights", weights);
  const size_t stride = Rows::stride_for(kInner);
  for (int chunk : {kRows, 7, 2, 1}) {
    std::vector<float> y(kRows * stride);
    for (int row = 0; row < kRows; row += chunk) {
      const int count = std::min(chunk, kRows - row);
      Matrix::apply({{&matrix, nullptr, 0, count}}, {&x[row * kInputs], kInputs, count}, nullptr,
                    {nullptr, Finish::kKeep, {}, &matrix}, {&y[row * stride], stride, count});
    }
    print(kernels, name, std::to_string(chunk).c_str(), y);
  }
}

int main(int count, char** arguments) {
  const char* blocks[] = {"q4_0", "q5_0", "q5_1", "q8_0", "mxfp4", "q4_k", "q5_k", "q6_k"};
  const char* dtypes[] = {"float32", "bfloat16", "float16", "int8", "int4"};
  for (const Kernels* kernels : supported_kernels()) {
    for (int dtype = 0; dtype < 5; dtype++) {
      const auto show = [&](const char* name, const std::vector<float>& values) {
        print(*kernels, dtypes[dtype], name, values);
      };
      Layer alone(kernels->name, Dtype(dtype), 1), shared(kernels->name, Dtype(dtype), 3);
      show("product", shared.run(shared.product, kTokens));
      show("whole", shared.run(shared.logits, kTokens));
      show("chunked", shared.run(shared.logits, 7));
      show("singly", alone.run(alone.logits, 1));
      show("blocks", shared.run(shared.blocks, kTokens));
      show("blocks-singly", alone.run(alone.blocks, 1));
      show("draws", shared.draws());
    }
    for (int i = 0; count > 1 && i < 8; i++)
      print_blocks(*kernels, arguments[1], blocks[i], Dtype(5 + i));
  }
}

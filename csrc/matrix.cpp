#include "matrix.h"

#include <cstring>

#include "kernels/bfloat16.h"

namespace umbel {

Matrix::Matrix(std::shared_ptr<Cpu> owner, int output_count, int input_count, Dtype type)
    : cpu(std::move(owner)),
      outputs(checked_size(output_count)),
      inputs(checked_size(input_count)),
      dtype(type),
      steps_(divide_up(inputs, terms_per_word(dtype))) {
  const auto lock = cpu->lock();
  const size_t words = round_up(outputs, cpu->kernels.block) * steps_;
  words_ = reinterpret_cast<Word*>(cpu->weights.allocate(words * sizeof(Word)));
}

Word* Matrix::column(size_t output) const {
  const size_t panel = cpu->kernels.panel;
  return words_ + output / panel * panel * steps_ + output % panel;
}

void Matrix::fill(int first, int count, const void* source) {
  require(first >= 0 && count >= 0 && count <= outputs - first, "rows lie outside the matrix");
  const size_t panel = cpu->kernels.panel;
  const size_t row_bytes = inputs * sizeof(Word) / terms_per_word(dtype);
  const size_t whole_steps = row_bytes / sizeof(Word);
  // A task is a whole block, so that threads don't write to the same cache lines.
  cpu->pool().run(divide_up(count, kMaxBlock), [&](int task, int) {
    for (int row = task * kMaxBlock; row < std::min(count, (task + 1) * kMaxBlock); row++) {
      const char* from = static_cast<const char*>(source) + row * row_bytes;
      Word* to = column(first + row);
      for (size_t step = whole_steps; step > 0; step--, to += panel, from += sizeof(Word)) {
        memcpy(to, from, sizeof(Word));
      }
      memcpy(to, from, row_bytes % sizeof(Word));
    }
  });
}

void Matrix::unpack(int output, float* row) const {
  const Word* words = column(output);
  const size_t panel = cpu->kernels.panel;
  if (dtype == Dtype::kFloat32) {
    for (int i = 0; i < inputs; i++) memcpy(row + i, words + i * panel, sizeof(float));
  } else {
    for (int i = 0; i < inputs; i++) row[i] = from_bfloat16(words[i / 2 * panel] >> (i % 2 * 16));
  }
}

void Matrix::apply(Rows x, const float* bias, Rows out) const {
  const ProductKernels& kernels = cpu->products(dtype);
  const void* input = x.data;
  size_t input_stride = x.stride;
  if (kernels.input_bytes != sizeof(float) || inputs % terms_per_word(dtype) != 0) {
    // An odd number of cache lines keeps a tile's rows in different cache sets.
    const size_t row_bytes = (divide_up((inputs + 1) * kernels.input_bytes, 64) | 1) * 64;
    char* prepared = cpu->scratch.reserve<char>(x.count * row_bytes);
    cpu->for_rows(x.count, inputs,
                  [&](int row) { kernels.prepare(x[row], inputs, prepared + row * row_bytes); });
    input = prepared;
    input_stride = row_bytes / kernels.input_bytes;
  }

  // Tasks shrink as the work runs out: long ones stream memory best, short ones end together.
  const int block = cpu->kernels.block, blocks = divide_up(outputs, block);
  std::vector<int> starts{0};
  while (starts.back() < blocks) {
    starts.push_back(starts.back() + divide_up(blocks - starts.back(), 2 * cpu->pool().size()));
  }
  cpu->pool().run(starts.size() - 1, [&](int task, int) {
    const int first = starts[task] * block;
    kernels.linear({input, input_stride, column(first), bias ? bias + first : nullptr,
                    out.data + first, out.stride, x.count, static_cast<int>(steps_),
                    starts[task + 1] - starts[task]});
  });
}

}  // namespace umbel

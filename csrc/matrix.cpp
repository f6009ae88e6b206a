#include "matrix.h"

#include <cstring>

#include "kernels/halves.h"

namespace umbel {

Matrix::Matrix(std::shared_ptr<Cpu> owner, int output_count, int input_count, Dtype type,
               bool has_gate)
    : cpu(std::move(owner)),
      outputs(checked_size(output_count)),
      inputs(checked_size(input_count)),
      dtype(type),
      gated(has_gate),
      kernels_(cpu->kernels.products[static_cast<int>(dtype)]),
      steps_(divide_up(inputs, kernels_.terms)),
      depth_(kernels_.words(steps_)),
      lanes_(cpu->kernels.lanes),
      blocks_(divide_up(width(), kPlanes * lanes_)),
      // Some spare lines keep the planes in different cache sets.
      plane_words_(round_up(blocks_ * block_words(), 1024) + 272) {
  require(!gated || outputs % 2 == 0, "a gate needs half of the outputs");
  const auto lock = cpu->lock();
  words_ = reinterpret_cast<Word*>(cpu->weights.allocate(bytes()));
  // Threads that first touch a huge page together each clear a copy of it, so give them one apiece.
  cpu->pool().run(divide_up(bytes(), kHugePage),
                  [&](size_t page, int) { words_[page * kHugePage / sizeof(Word)] = 0; });
}

size_t Matrix::place(int output) const {
  if (!gated) return output;
  const size_t block = kPlanes * lanes_, index = output % width();
  return (index / block * 2 + output / width()) * block + index % block;
}

Word* Matrix::column(int output) const {
  const size_t at = place(output), vector = at / lanes_;
  return words_ + vector % kPlanes * plane_words_ + vector / kPlanes * depth_ * lanes_ +
         at % lanes_;
}

// The first of a step's two terms lies here for `term` 0, and the second for 1.
char* Matrix::float16_of(int output, int term) const {
  const int lane = place(output) % lanes_;
  return reinterpret_cast<char*>(column(output) - lane) + 2 * (term * lanes_ + lane);
}

QuantisedColumn Matrix::quantised(int output) const {
  return {column(output), lanes_, dtype == Dtype::kInt8 ? 8 : 4, cpu->kernels.weight_offset};
}

const char* Matrix::block_at(size_t block) const {
  return reinterpret_cast<const char*>(words_ + block * block_words());
}

void Matrix::pack(int output, const char* from) {
  const size_t row_bytes = size_t{1} * inputs * source_bytes(dtype);
  if (is_integer(dtype)) {
    quantised(output).write(reinterpret_cast<const float*>(from), inputs);
  } else if (kernels_.encode) {
    kernels_.encode(reinterpret_cast<const uint16_t*>(from), inputs, column(output));
  } else if (dtype == Dtype::kFloat16) {
    char* const terms[2] = {float16_of(output, 0), float16_of(output, 1)};
    for (int i = 0; i < inputs; i++) {
      memcpy(terms[i % 2] + i / 2 * lanes_ * sizeof(Word), from + 2 * i, 2);
    }
  } else {
    Word* to = column(output);
    for (size_t left = row_bytes / sizeof(Word); left > 0; left--, to += lanes_) {
      memcpy(to, from, sizeof(Word));
      from += sizeof(Word);
    }
    memcpy(to, from, row_bytes % sizeof(Word));
  }
}

void Matrix::fill(int first, int count, const void* source) {
  require(first >= 0 && count >= 0 && count <= outputs - first, "rows lie outside the matrix");
  const size_t row_bytes = size_t{1} * inputs * source_bytes(dtype);
  // A task is a whole block, so that threads don't write to the same cache lines.
  cpu->pool().run(divide_up(count, kMaxBlock), [&](int task, int) {
    for (int row = task * kMaxBlock; row < std::min(count, (task + 1) * kMaxBlock); row++) {
      pack(first + row, static_cast<const char*>(source) + row * row_bytes);
    }
  });
}

void Matrix::unpack(int output, float* row) const {
  const Word* words = column(output);
  if (is_integer(dtype)) {
    quantised(output).read(row, inputs);
  } else if (kernels_.decode) {
    kernels_.decode(words, inputs, row);
  } else if (dtype == Dtype::kFloat16) {
    const char* const terms[2] = {float16_of(output, 0), float16_of(output, 1)};
    for (int i = 0; i < inputs; i++) {
      uint16_t half;
      memcpy(&half, terms[i % 2] + i / 2 * lanes_ * sizeof(Word), sizeof half);
      row[i] = from_float16(half);
    }
  } else if (dtype == Dtype::kFloat32) {
    for (int i = 0; i < inputs; i++) memcpy(row + i, words + i * lanes_, sizeof(float));
  } else {
    for (int i = 0; i < inputs; i++) row[i] = from_bfloat16(words[i / 2 * lanes_] >> (i % 2 * 16));
  }
}

std::vector<float> Matrix::arrange(const std::vector<float>& bias) const {
  require(bias.size() == static_cast<size_t>(outputs), "the bias has the wrong width");
  std::vector<float> arranged(blocks_ * kPlanes * lanes_ * (1 + gated));
  for (int output = 0; output < outputs; output++) arranged[place(output)] = bias[output];
  return arranged;
}

void Matrix::apply(const std::vector<Part>& parts, Rows x, const int* sources, const Call& call,
                   Rows out) {
  const Matrix& like = *parts[0].matrix;
  const ProductKernels& kernels = like.kernels_;
  Cpu& cpu = *like.cpu;
  const char* input = reinterpret_cast<const char*>(x.data);
  size_t input_stride = x.stride * sizeof(float), run_stride = 0;
  if (sources || !kernels.takes_floats || like.inputs % kernels.terms != 0) {
    input_stride = kernels.row_bytes(like.steps_);
    run_stride = out.count * input_stride;
    char* prepared = cpu.scratch.reserve<char>(kernels.runs(like.steps_) * run_stride);
    cpu.for_rows(out.count, like.inputs, [&](int row) {
      kernels.prepare(x[sources ? sources[row] : row], like.inputs, prepared + row * input_stride,
                      run_stride);
    });
    input = prepared;
  }

  // Rows are cut into groups of whole tiles, so that even a few blocks are work for every thread.
  const int blocks = like.blocks_, block_width = kPlanes * like.lanes_;
  const bool is_small = blocks * parts.size() < size_t{8} * cpu.pool().size();
  std::vector<int> starts{0};  // of each part's tasks
  for (const Part& part : parts) {
    const int tiles = divide_up(part.count, kernels.tile_rows);
    const int needed = divide_up(tiles, kMaxRows / kernels.tile_rows);
    starts.push_back(starts.back() + blocks * std::max(is_small ? std::min(tiles, 2) : 1, needed));
  }
  cpu.share_out(starts.back(), [&](int task, int thread, bool goes_on) {
    const size_t index = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    const auto& [matrix, bias, first_row, count] = parts[index];
    const int groups = (starts[index + 1] - starts[index]) / blocks;
    const size_t block = (task - starts[index]) / groups, group = (task - starts[index]) % groups;
    const size_t tiles = divide_up(count, kernels.tile_rows);
    const size_t first = first_row + count * (tiles * group / groups) / tiles;
    const size_t end = first_row + count * (tiles * (group + 1) / groups) / tiles;
    const size_t at = first * out.stride + block * block_width;
    const bool is_last = block + 1 == static_cast<size_t>(blocks) && index + 1 < parts.size();
    const char* following =
        is_last ? parts[index + 1].matrix->block_at(0) : matrix->block_at(block + 1);
    const char* upcoming =
        goes_on ? following + group * (like.block_words() * sizeof(Word) / groups)
                : call.next->block_at(cpu.shares.first_of(thread, call.next->blocks_));
    kernels.linear({input + first * input_stride, input_stride, run_stride,
                    matrix->words_ + block * like.block_words(), like.plane_words_,
                    bias ? bias + block * block_width * (1 + like.gated) : nullptr,
                    call.residual ? call.residual + at : nullptr, out.data + at, out.stride,
                    static_cast<int>(end - first), static_cast<int>(like.steps_), call.finish,
                    call.activation, upcoming, groups});
  });
}

}  // namespace umbel

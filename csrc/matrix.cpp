#include "matrix.h"

#include <cstring>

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
  require(inputs % kernels_.packing.block_terms == 0, "the inputs are not whole blocks");
  const auto lock = cpu->lock();
  words_ = reinterpret_cast<Word*>(cpu->weights.allocate(bytes()));
}

size_t Matrix::place(int output) const {
  if (!gated) return output;
  const size_t block = kPlanes * lanes_, index = output % width();
  return (index / block * 2 + output / width()) * block + index % block;
}

Word* Matrix::vector_of(size_t place) const {
  const size_t vector = place / lanes_;
  return words_ + vector % kPlanes * plane_words_ + vector / kPlanes * depth_ * lanes_;
}

const char* Matrix::block_at(size_t block) const {
  return reinterpret_cast<const char*>(words_ + block * block_words());
}

size_t Matrix::source_bytes(Dtype source_dtype) const {
  const bool quantises = dtype == Dtype::kInt8 || dtype == Dtype::kInt4;
  require(quantises ? source_dtype <= Dtype::kFloat16 : source_dtype == dtype,
          "the rows have the wrong type");
  const Packing& source = cpu->kernels.products[static_cast<int>(source_dtype)].packing;
  return size_t{1} * inputs / source.block_terms * source.block_bytes;
}

void Matrix::fill(int first, int count, const void* source, Dtype source_dtype) {
  require(first >= 0 && count >= 0 && count <= outputs - first, "rows lie outside the matrix");
  const Packing& packing = kernels_.packing;
  const size_t given_bytes = source_bytes(source_dtype);
  const size_t row_bytes = size_t{1} * inputs / packing.block_terms * packing.block_bytes;
  const char* from = static_cast<const char*>(source);
  std::vector<float> widened;
  std::vector<char> padded;
  std::vector<Word> packed;
  for (int output = first, rows; output < first + count;
       output += rows, from += rows * given_bytes) {
    const size_t lane = place(output) % lanes_;
    rows = std::min<int>({int(lanes_ - lane), first + count - output, width() - output % width()});
    SourceRows own{from, row_bytes};
    if (given_bytes != row_bytes) {
      widened.resize(lanes_ * inputs);
      cpu->kernels.widen(reinterpret_cast<const uint16_t*>(from), source_dtype, widened.data(),
                         size_t{1} * rows * inputs);
      own.data = reinterpret_cast<const char*>(widened.data());
    }
    Word* const to = vector_of(place(output));
    if (size_t(rows) == lanes_) {
      packing.pack(own, inputs, to);
      continue;
    }
    // Only these lanes are written, since another thread may have the others.
    padded.assign(lanes_ * row_bytes, 0);
    packed.assign(lanes_ * depth_, 0);
    memcpy(padded.data(), own.data, rows * row_bytes);
    packing.pack({padded.data(), row_bytes}, inputs, packed.data());
    for (size_t at = 0; at < packed.size() * sizeof(Word); at += lanes_ * packing.lane_bytes) {
      memcpy(reinterpret_cast<char*>(to) + at + lane * packing.lane_bytes,
             reinterpret_cast<char*>(packed.data()) + at, rows * packing.lane_bytes);
    }
  }
}

void Matrix::unpack(int output, float* row) const {
  kernels_.packing.unpack(vector_of(place(output)), place(output) % lanes_, inputs, row);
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
    const size_t runs = kernels.runs(like.steps_), run_bytes = out.count * input_stride;
    run_stride = runs > 1 ? run_bytes : 0;
    char* prepared = cpu.scratch.reserve<char>(runs * run_bytes);
    cpu.for_rows(out.count, like.inputs, [&](int row) {
      kernels.prepare(x[sources ? sources[row] : row], like.inputs, prepared + row * input_stride,
                      run_stride);
    });
    input = prepared;
  }

  // Rows are cut into groups of whole tiles, so that even a few blocks are work for every thread.
  const int blocks = like.blocks_, block_width = kPlanes * like.lanes_;
  const bool is_small = blocks * parts.size() < size_t{4} * cpu.pool().size();
  std::vector<int> starts{0};  // of each part's tasks
  for (const Part& part : parts) {
    const int tiles = divide_up(part.count, kernels.tile_rows);
    const int needed = divide_up(tiles, kernels.task_rows / kernels.tile_rows);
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
                    call.activation, upcoming, groups, call.addend,
                    static_cast<int>(block * (1 + like.gated)), static_cast<int>(first)});
  });
}

}  // namespace umbel

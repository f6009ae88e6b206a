#include "adapter.h"

#include <cstring>

namespace umbel {
namespace {

constexpr int kPieceRows = 12;    // their prepared inputs stay in the L1 cache
constexpr int kLookAhead = 1024;  // bytes of A

const LowRankKernels& kernels_for(const Cpu* cpu, Dtype dtype) {
  require(cpu && dtype <= Dtype::kBfloat16, "an adapter needs a Cpu, and float32 or bfloat16");
  return cpu->kernels.low_rank[static_cast<int>(dtype)];
}

// Writes one column's terms to its lane of [vectors][steps][lanes].
template <class Weight>
void pack_column(const Weight* terms, int count, size_t column, size_t steps, size_t lanes,
                 Word* words) {
  constexpr int kTerms = sizeof(Word) / sizeof(Weight);
  Word* word = words + column / lanes * steps * lanes + column % lanes;
  for (; count >= kTerms; count -= kTerms, terms += kTerms, word += lanes) {
    memcpy(word, terms, sizeof(Word));
  }
  if (count > 0) memcpy(word, terms, sizeof(Weight));
}

// An odd number of cache lines keeps a tile's rows in different cache sets.
size_t row_bytes(int width) { return (divide_up((width + 1) * sizeof(float), kLine) | 1) * kLine; }

}  // namespace

Adapter::Adapter(std::shared_ptr<Cpu> owner, Dtype dtype, const std::vector<Factors>& factors)
    : cpu(std::move(owner)), kernels(kernels_for(cpu.get(), dtype)) {
  for (const Factors& each : factors) {
    require(each.matrix->cpu == cpu, "the matrix belongs to another Cpu");
    require(!find(*each.matrix), "an adapter changes a matrix twice");
    changes_[each.matrix.get()] =
        dtype == Dtype::kFloat32 ? pack<float>(each) : pack<uint16_t>(each);
  }
}

template <class Weight>
Adapter::Change Adapter::pack(const Factors& factors) {
  const Matrix& matrix = *factors.matrix;
  const int rank = checked_size(factors.rank);
  const auto *a = static_cast<const Weight*>(factors.a), *b = static_cast<const Weight*>(factors.b);
  const size_t lanes = cpu->kernels.lanes, width = kPlanes * lanes, terms = kernels.terms;
  const size_t steps = divide_up(matrix.inputs, terms);
  const size_t ranks = round_up(rank, lanes);
  Word* const packed = allocate(ranks * steps);
  for (size_t r = 0; r < size_t(rank); r++) {
    pack_column(a + r * matrix.inputs, matrix.inputs, r, steps, lanes, packed);
  }
  Change change{factors.matrix, int(ranks), packed, {}};

  std::vector<std::vector<size_t>> blocks(divide_up(matrix.width(), width) * (1 + matrix.gated));
  for (int output = 0; output < matrix.outputs; output++) {
    blocks[matrix.place(output) / width].push_back(output);
  }
  for (const std::vector<size_t>& outputs : blocks) {
    int first = rank, end = 0;
    for (size_t output : outputs) {
      for (int r = 0; r < rank; r++) {
        if (b[output * rank + r] != 0) first = std::min(first, r), end = std::max(end, r + 1);
      }
    }
    first = std::min(first, end) / terms * terms;
    const size_t used = divide_up(end - first, terms);
    Word* const words = allocate(width * used);
    for (size_t output : outputs) {
      pack_column(b + output * rank + first, end - first, matrix.place(output) % width, used, lanes,
                  words);
    }
    change.b.push_back({words, int(first / terms), int(used)});
  }
  return change;
}

Word* Adapter::allocate(size_t words) {
  bytes_ += words * sizeof(Word);
  return reinterpret_cast<Word*>(memory_.allocate(words * sizeof(Word)));
}

const Adapter::Change* Adapter::find(const Matrix& matrix) const {
  const auto found = changes_.find(&matrix);
  return found == changes_.end() ? nullptr : &found->second;
}

const Addend* LowRankTerms::begin(const std::vector<AdapterRows>& adapters, const Matrix& matrix,
                                  Rows x) {
  runs_.clear(), pieces_.clear();
  int ranks = 0;
  for (const auto& [adapter, first, end] : adapters) {
    const Adapter::Change* change = adapter->find(matrix);
    if (!change) continue;
    ranks = std::max(ranks, change->ranks);
    runs_.push_back({&adapter->kernels, change, first, end});
    for (int row = first; row < end; row += kPieceRows) {
      const Run rows{&adapter->kernels, change, row, std::min(row + kPieceRows, end)};
      for (int rank = 0; rank < change->ranks; rank += kMaxBlock) pieces_.push_back({rows, rank});
    }
  }
  if (runs_.empty()) return nullptr;

  Cpu& cpu = *matrix.cpu;
  lanes_ = cpu.kernels.lanes;
  reduced_stride_ = row_bytes(ranks);
  reduced_ = memory_.reserve<char>(x.count * reduced_stride_);
  const size_t stride = row_bytes(matrix.inputs), share = kPieceRows * stride;
  char* const inputs = inputs_.reserve<char>(cpu.pool().size() * share);
  cpu.share_out(pieces_.size(), [&](int task, int thread, bool) {
    reduce(pieces_[task], x, inputs + thread * share, stride);
  });
  return this;
}

void LowRankTerms::reduce(const Piece& piece, Rows x, char* inputs, size_t input_stride) const {
  const auto& [kernels, change, first, end] = piece.rows;
  const int width = change->matrix->inputs, steps = divide_up(width, kernels->terms);
  const int rows = end - first, ranks = std::min(change->ranks - piece.first_rank, kMaxBlock);
  for (int row = 0; row < rows; row++) {
    kernels->prepare(x[first + row], width, inputs + row * input_stride);
  }
  alignas(kLine) float sums[kPieceRows][kMaxBlock];
  const Word* const weights = change->a + size_t{1} * piece.first_rank * steps;
  const char* const ahead = reinterpret_cast<const char*>(weights) + kLookAhead;
  kernels->multiply({inputs, input_stride, weights, sums[0], kMaxBlock, rows, steps, ranks / lanes_,
                     false, ahead, lanes_ * sizeof(Word)});
  char* const reduced = reduced_ + piece.first_rank * kernels->term_bytes;
  for (int row = 0; row < rows; row++) {
    kernels->prepare(sums[row], ranks, reduced + (first + row) * reduced_stride_);
  }
}

void LowRankTerms::add(int block, int first, int end, float* products, size_t stride) const {
  for (const Run& run : runs_) {
    const int from = std::max(first, run.first), rows = std::min(end, run.end) - from;
    const auto& [weights, first_step, steps] = run.change->b[block];
    if (rows <= 0 || steps == 0) continue;
    const LowRankKernels& kernels = *run.kernels;
    const size_t skipped = size_t{1} * first_step * kernels.terms * kernels.term_bytes;
    // The run's tiles share the work of fetching its next block.
    const char* next =
        reinterpret_cast<const char*>(weights + size_t{1} * kPlanes * lanes_ * steps);
    const size_t share = divide_up(lanes_ * sizeof(Word), divide_up(rows, kernels.tile_rows));
    kernels.multiply({reduced_ + from * reduced_stride_ + skipped, reduced_stride_, weights,
                      products + (from - first) * stride, stride, rows, steps, kPlanes, true, next,
                      share});
  }
}

}  // namespace umbel

// LoRA beside the weights: a row with an adapter gets x W' + (x A') B'.
//
// x A' is computed first, for each run of rows that share an adapter. Each block of x W' then takes
// its part of the second product while it is in the L1 cache, before its gate or its residual. Both
// are chains within one row, and other rows are not touched, so no bit depends on a neighbour.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "matrix.h"
#include "step.h"

namespace umbel {

class Adapter {
 public:
  // In a fused matrix each part has ranks of its own, and zeros in `b` for the others.
  struct Factors {
    std::shared_ptr<const Matrix> matrix;
    int rank;
    const void *a, *b;  // [rank][inputs] and [outputs][rank]
  };

  // In float32 or bfloat16, whatever the matrices are. It never changes, so it needs no lock.
  Adapter(std::shared_ptr<Cpu> cpu, Dtype dtype, const std::vector<Factors>& factors);
  Adapter(const Adapter&) = delete;

  // What it adds to one matrix. All weights lie as a LowRankTask reads them.
  struct Change {
    struct Block {  // it keeps only the ranks that its columns use
      const Word* weights;
      int first_step, steps;  // of the ranks
    };
    std::shared_ptr<const Matrix> matrix;
    int ranks;  // padded to whole vectors
    const Word* a;
    std::vector<Block> b;  // in the order of the matrix's packed columns
  };

  // Null if it leaves the matrix as it is.
  const Change* find(const Matrix& matrix) const;

  size_t bytes() const { return bytes_; }

  const std::shared_ptr<Cpu> cpu;
  const LowRankKernels& kernels;

 private:
  template <class Weight>
  Change pack(const Factors& factors);
  Word* allocate(size_t words);

  Arena memory_{4 * kHugePage};
  size_t bytes_ = 0;
  std::unordered_map<const Matrix*, Change> changes_;
};

// The adapters' terms of one product at a time.
class LowRankTerms final : public Addend {
 public:
  // Computes x A'. Returns null if no row's adapter changes the matrix.
  const Addend* begin(const std::vector<AdapterRows>& adapters, const Matrix& matrix, Rows x);

  void add(int block, int first, int end, float* products, size_t stride) const override;

 private:
  struct Run {
    const LowRankKernels* kernels;
    const Adapter::Change* change;
    int first, end;
  };
  // Some of a run's rows, and a block of its ranks.
  struct Piece {
    Run rows;
    int first_rank;
  };
  void reduce(const Piece& piece, Rows x, char* inputs, size_t input_stride) const;

  std::vector<Run> runs_;
  std::vector<Piece> pieces_;
  Scratch inputs_, memory_;
  char* reduced_ = nullptr;  // [rows][reduced_stride_]: x A', prepared
  size_t reduced_stride_ = 0;
  int lanes_ = 0;
};

}  // namespace umbel

// A weight matrix, packed in vectors of output columns: [planes][blocks][words][lanes].
#pragma once

#include <memory>
#include <vector>

#include "cpu.h"

namespace umbel {

class Matrix {
 public:
  // A `gated` one has the gate's outputs and then as many others, and stores their blocks in turn.
  Matrix(std::shared_ptr<Cpu> cpu, int outputs, int inputs, Dtype dtype, bool gated);

  // Packs the weights of `count` outputs, from `first` on. `source` has a row for each, of `dtype`,
  // or of any floats if that is int8 or int4. It needs no lock: threads may fill different outputs.
  void fill(int first, int count, const void* source, Dtype source_dtype);

  // Of one row of such a source.
  size_t source_bytes(Dtype source_dtype) const;

  // The weights of one output: an embedding, so that a tied matrix is kept once.
  void unpack(int output, float* row) const;

  // A value for each output, in the order of the packed columns.
  std::vector<float> arrange(const std::vector<float>& bias) const;

  // A run of a product's rows, and the matrix for them.
  struct Part {
    const Matrix* matrix;
    const float* bias;  // arranged, or null
    int first, count;
  };
  struct Call {
    const float* residual;  // laid out as `out`
    Finish finish;
    Activation activation;
    const Matrix* next;  // to prefetch
    const Addend* addend = nullptr;
  };
  // The matrices must be alike. Row i of `out` is from row sources[i] of `x`, or without `sources`
  // from row i. The rows of `out` are padded to kMaxBlock.
  static void apply(const std::vector<Part>& parts, Rows x, const int* sources, const Call& call,
                    Rows out);

  size_t bytes() const { return kPlanes * plane_words_ * sizeof(Word); }
  int width() const { return outputs / (1 + gated); }  // of the result
  size_t place(int output) const;                      // among the packed columns

  const std::shared_ptr<Cpu> cpu;
  const int outputs, inputs;
  const Dtype dtype;
  const bool gated;

 private:
  Word* vector_of(size_t place) const;
  // In each plane, for one block of the result.
  size_t block_words() const { return depth_ * lanes_ * (1 + gated); }
  const char* block_at(size_t block) const;

  const ProductKernels& kernels_;
  const size_t steps_, depth_;  // depth is in words
  const size_t lanes_;
  const int blocks_;
  const size_t plane_words_;
  Word* words_;
};

}  // namespace umbel

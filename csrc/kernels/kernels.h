// What every instruction set provides: single-threaded kernels on raw pointers, unchecked.
//
// Each isa_*.cpp is compiled with its own flags, so the code it includes has internal linkage and
// uses no standard-library templates. Otherwise the linker could keep the AVX-512 copy of a
// function and call it on a CPU without AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

namespace umbel {

enum class Dtype {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,
  kInt4,
  // GGML's blocks.
  kQ4_0,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kMxfp4,
  kQ4_K,
  kQ5_K,
  kQ6_K
};
constexpr int kDtypes = static_cast<int>(Dtype::kQ6_K) + 1;

// kClampedSilu is gpt-oss's, which as a gate also clamps the other factor and adds 1 to it.
enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kClampedSilu };

// Weights, keys and values are stored in words. A word holds what one output column needs for one
// step of a sum: a float32, or the bfloat16s of two consecutive terms, the earlier in the low half.
// The words of a vector of float16s hold all its columns' first terms, and then their second.
using Word = uint32_t;

// Quantised weights have a scale for so many terms, or for each half. See quantised_layout.h.
constexpr int kGroup = 32;
// Of int4, spaced as bell-shaped weights are. The first is for a group's largest, whatever its
// sign.
constexpr int8_t kLevels[16] = {-127, -103, -82, -65, -50, -36, -23, -11,
                                0,    12,   25,  38,  53,  70,  89,  112};

constexpr int kLine = 64;      // bytes in a cache line
constexpr int kPageSize = 32;  // tokens in a KV page
constexpr int kMaxLanes = 16;  // floats in the widest vector
constexpr int kMaxBlock = 64;  // columns in the widest block of a matrix
// A block of a matrix is so many vectors of columns, each in a plane of its own. A core reads
// memory a quarter faster from four long streams than from one.
constexpr int kPlanes = 4;
constexpr int kMaxRows = 132;  // in a LinearTask

// What becomes of a product y = x W' + bias.
enum class Finish {
  kKeep,
  kAdd,       // y + residual
  kActivate,  // activation(y)
  kGate,      // activation(y) * the product of the next block
};

// A term that some rows of a product get before its finish.
struct Addend {
  // `products` has the rows [first, end) of one block of packed columns.
  virtual void add(int block, int first, int end, float* products, size_t stride) const = 0;
};

// One block of output columns, for a few rows.
struct LinearTask {
  const void* input;                // [runs][rows], as `prepare` writes them
  size_t input_stride, run_stride;  // in bytes
  const Word* weights;              // in the first plane: [words][lanes]
  size_t plane_stride;
  const float* bias;      // [columns], or null
  const float* residual;  // [rows][output_stride]
  float* output;          // [rows][output_stride]
  size_t output_stride;
  int rows, steps;
  Finish finish;
  Activation activation;
  // The weights that follow, and how many tasks share these and the fetching of those.
  const char* upcoming;
  int sharers;
  const Addend* addend;  // or null
  int block, first_row;  // where the task stands in its product, in packed columns
};

// One of an adapter's two products, for a few rows.
struct LowRankTask {
  const void* input;    // [rows], as `prepare` writes them
  size_t input_stride;  // in bytes
  const Word* weights;  // [vectors][steps][lanes]
  float* output;        // [rows][output_stride]
  size_t output_stride;
  int rows, steps, vectors;
  bool adds;               // to what the output holds
  const char* upcoming;    // to prefetch meanwhile; laid out as the weights are
  size_t upcoming_stride;  // bytes of it for each step of each tile
};

// A token whose queries attend to the positions [first, end) of a sequence.
struct Attender {
  int row, position, first, end;
  const int* pages;
};

// All the query heads of one KV head, for a few tokens.
struct AttentionTask {
  const Attender* tokens;
  int token_count, group, head_size;
  int value_width;       // head_size, padded to whole vectors
  const float* queries;  // [rows][query_stride], at the group's first head
  float* output;         // [rows][output_stride], likewise
  size_t query_stride, output_stride;
  const Word *keys, *values;  // in page 0
  size_t page_stride;
  float scale;
  // Null, or for each head of the group, what to add to a score by the key's position less the
  // query's: from -bias_reach on, 2 * bias_reach entries. A page's worth at each end is constant.
  const float* bias;
  int bias_reach;
  float* scratch;
  float cap = 0;                 // if set, a score is cap * tanh(score / cap)
  const float* sinks = nullptr;  // for each head of the group, a score that has no value
};

// Floats of AttentionTask::scratch: see `Attention` for its parts.
static constexpr size_t attention_scratch(size_t query_rows, size_t value_width) {
  return query_rows * (2 * value_width + 2 * kPageSize + 2 * kMaxLanes) + value_width;
}

// One head of one token, to be written to its slot in a page.
struct SlotTask {
  const float *key, *value;
  Word *keys, *values;
  int slot, head_size, value_width;
};

constexpr int kMaxTaps = 16;

// One token of a convolution.
struct ConvolutionTask {
  const float* inputs[kMaxTaps];  // each [width], the oldest first
  const float* weights;           // [taps][width]
  const float* bias;              // [width], or null
  float* output;
  int width, taps;
  bool silu;
};

constexpr int kDeltaStrip = 64;  // columns of a state

// One token of the delta rule, for a strip of one head: S = decay S + k (rate (v - decay S'k))'.
struct DeltaTask {
  const float *query, *key;  // [key_size]
  const float* value;        // [kDeltaStrip]
  const float* before;       // [key_size][kDeltaStrip]
  float* after;              // which may be the same
  float* output;             // [kDeltaStrip]: S'q
  int key_size;
  float decay, rate;
};

struct PageKernels {
  size_t (*key_words)(size_t head_size);  // of one head in a page
  size_t (*value_words)(size_t value_width);
  void (*prefetch)(const SlotTask&);  // stores alone would wait for its lines one by one
  void (*store)(const SlotTask&);
  void (*attend)(const AttentionTask&);
};

// A row of weights for each lane, one after another.
struct SourceRows {
  const char* data;
  size_t bytes;  // of each
};

// How a vector of columns gets its weights, and gives one column's back.
struct Packing {
  void (*pack)(const SourceRows&, int width, Word* words);
  void (*unpack)(const Word* words, int lane, int width, float* weights);
  int block_terms, block_bytes;   // of a source row, which is float32 for int8 and int4
  int lane_bytes = sizeof(Word);  // that lie together, of one column
};

struct ProductKernels {
  // Writes a row as `linear` reads it, padded with zeros to a whole step. Only some formats cut it
  // into several runs.
  void (*prepare)(const float* row, int width, char* prepared, size_t run_stride);
  void (*linear)(const LinearTask&);
  size_t (*words)(size_t steps);  // of a column
  size_t (*runs)(size_t steps);
  size_t (*row_bytes)(size_t steps);  // of a prepared row, in each run
  int tile_rows, task_rows;
  int terms;          // in a step
  bool takes_floats;  // a row of whole steps needs no preparing
  Packing packing;
};

struct LowRankKernels {
  void (*prepare)(const float* row, int width, void* prepared);  // pads to a whole step
  void (*multiply)(const LowRankTask&);
  int tile_rows;
  int terms;       // in a step
  int term_bytes;  // of a prepared row
};

struct Kernels {
  const char* name;
  int lanes;                         // columns in a vector
  ProductKernels products[kDtypes];  // by Dtype
  PageKernels pages[2];              // by Dtype: float32 or bfloat16
  LowRankKernels low_rank[2];        // likewise
  // LayerNorm if `centre`, else RMSNorm. `bias` may be null.
  void (*norm)(const float* x, const float* gain, const float* bias, float* out, int width,
               float epsilon, bool centre);
  // Turns the pairs (i, i + pairs) of one head by `turns`: [cosines | sines].
  void (*rotate)(const float* x, const float* turns, float* out, int head_size, int pairs);
  void (*add)(const float* a, const float* b, float* out, int width);
  void (*scale)(const float* x, float factor, float* out, int width);
  float (*maximum)(const float* x, int width);  // ignores NaN
  // The first index from `start` on with x >= bar, or `width`.
  int (*find)(const float* x, float bar, int start, int width);
  // out = exp((x - shift) * scale), unless `out` is null. Returns the sum.
  double (*exponentiate)(const float* x, float shift, float scale, float* out, int width);
  void (*accumulate)(const float* x, float factor, float* sum, int width);
  void (*multiply)(const float* a, const float* b, float* out, int width);
  void (*activate)(const float* x, Activation activation, float* out, int width);
  void (*cap)(const float* x, float limit, float* out, int width);  // limit * tanh(x / limit)
  void (*convolve)(const ConvolutionTask&);
  void (*delta_rule)(const DeltaTask&);
  void (*widen)(const uint16_t* halves, Dtype dtype, float* out, size_t count);
};

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx;
extern const Kernels kNeon, kNeonDot, kNeonBf16;

}  // namespace umbel

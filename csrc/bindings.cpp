// The extension's door. backends/native/_kernels.pyi describes it for Python.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace umbel;

namespace {

template <class T, class... Layout>
using Array2d = nb::ndarray<T, nb::ndim<2>, nb::device::cpu, Layout...>;

template <class T>
Rows rows_of(const T& array) {
  require(array.shape(0) <= kMaxSize && array.shape(1) <= kMaxSize, "the array is too large");
  require(reinterpret_cast<uintptr_t>(array.data()) % alignof(float) == 0,
          "the array is unaligned");
  return {array.data(), array.shape(1), static_cast<int>(array.shape(0))};
}

// Runs `body` without the GIL, as the only user of `cpu`.
template <class Body>
auto exclusively(Cpu& cpu, Body body) {
  nb::gil_scoped_release released;
  const auto lock = cpu.lock();
  return body();
}

// A method that records, and so must not overlap a run.
template <class Result, class... Arguments>
auto recording(Result (Program::*method)(Arguments...)) {
  return [method](Program& program, Arguments... arguments) {
    const auto lock = program.cpu->lock();
    return (program.*method)(std::move(arguments)...);
  };
}

Dtype dtype_of(nb::dlpack::dtype given, const Matrix& matrix) {
  if (given == nb::dtype<float>()) return Dtype::kFloat32;
  if (given == nb::dtype<uint16_t>()) return Dtype::kBfloat16;
  if (given == nb::dlpack::dtype{nb::dtype<float>().code, 16, 1}) return Dtype::kFloat16;
  require(given == nb::dtype<uint8_t>() && matrix.dtype > Dtype::kInt4,
          "the rows have the wrong type");
  return matrix.dtype;
}

void fill(Matrix& matrix, int first, Array2d<nb::ro, nb::c_contig> rows) {
  const Dtype dtype = dtype_of(rows.dtype(), matrix);
  require(reinterpret_cast<uintptr_t>(rows.data()) % rows.itemsize() == 0,
          "the rows are unaligned");
  require(
      rows.shape(0) <= kMaxSize && rows.shape(1) * rows.itemsize() == matrix.source_bytes(dtype),
      "the rows have the wrong shape");
  nb::gil_scoped_release released;
  matrix.fill(first, rows.shape(0), rows.data(), dtype);
}

using Factor = Array2d<nb::ro, nb::c_contig>;

void pack_adapter(Adapter* place, std::shared_ptr<Cpu> cpu, Dtype dtype,
                  const std::vector<std::tuple<std::shared_ptr<Matrix>, Factor, Factor>>& changes) {
  std::vector<Adapter::Factors> factors;
  for (const auto& [matrix, a, b] : changes) {
    require(bool(matrix), "a change needs a matrix");
    for (const Factor* factor : {&a, &b}) {
      require(dtype_of(factor->dtype(), *matrix) == dtype, "the rows have the wrong type");
      require(reinterpret_cast<uintptr_t>(factor->data()) % factor->itemsize() == 0,
              "the rows are unaligned");
    }
    require(a.shape(0) <= kMaxSize && a.shape(0) == b.shape(1) &&
                a.shape(1) == size_t(matrix->inputs) && b.shape(0) == size_t(matrix->outputs),
            "the rows have the wrong shape");
    factors.push_back({matrix, int(a.shape(0)), a.data(), b.data()});
  }
  nb::gil_scoped_release released;
  new (place) Adapter(cpu, dtype, factors);
}

// A copy of a NumPy array or an array.array, which other threads then cannot change.
std::vector<int> ints_of(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
    throw nb::python_error();
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> releasing(&view, PyBuffer_Release);
  require(std::string_view(view.format) == "i", "an array must be of int32");
  std::vector<int> values(view.len / sizeof(int));
  std::copy_n(static_cast<const char*>(view.buf), view.len, reinterpret_cast<char*>(values.data()));
  return values;
}

Mask mask_of(nb::handle bits) {
  if (bits.is_none()) return {};
  require(nb::isinstance<nb::bytes>(bits), "a mask must be bytes");
  const auto bytes = nb::borrow<nb::bytes>(bits);
  return std::string(bytes.c_str(), bytes.size());
}

// These take the types of the same name in protocols.py.

PageTables page_tables_of(nb::handle tables) {
  return {ints_of(tables.attr("lengths")), ints_of(tables.attr("pages")),
          ints_of(tables.attr("starts"))};
}

StateSlots state_slots_of(nb::handle slots) {
  return {ints_of(slots.attr("reads")), ints_of(slots.attr("writes"))};
}

Edits edits_of(nb::handle edits) {
  if (edits.is_none()) return {};
  return {ints_of(edits[0]), ints_of(edits[1]), ints_of(edits[2]), mask_of(edits[3])};
}

std::vector<AdapterRows> adapter_rows_of(nb::handle runs) {
  std::vector<AdapterRows> rows;
  for (nb::handle run : runs) {
    const auto adapter = nb::cast<std::shared_ptr<Adapter>>(run.attr("adapter").attr("weights"));
    rows.push_back({adapter, nb::cast<int>(run.attr("first")), nb::cast<int>(run.attr("end"))});
  }
  return rows;
}

void run(Program& program, nb::handle sequences, nb::handle sources, nb::handle copies,
         nb::handle logit_rows, std::optional<int> output, Array2d<float, nb::c_contig> result,
         nb::handle states) {
  const Batch batch{ints_of(sequences.attr("tokens")),
                    ints_of(sequences.attr("starts")),
                    page_tables_of(sequences.attr("tables")),
                    sources.is_none() ? std::nullopt : std::optional(page_tables_of(sources)),
                    ints_of(logit_rows),
                    ints_of(copies),
                    states.is_none() ? std::nullopt : std::optional(state_slots_of(states)),
                    adapter_rows_of(sequences.attr("adapters"))};
  const Rows rows = rows_of(result);
  exclusively(*program.cpu, [&] { program.run(batch, output, rows); });
}

void register_params(SamplingParams* place, int vocabulary, double temperature, int top_k,
                     double top_p, double min_p, float repetition_penalty, nb::handle prompt_tokens,
                     double presence_penalty, double frequency_penalty,
                     std::vector<std::pair<int, float>> logit_bias, nb::handle allowed,
                     int top_logprobs, int candidates, bool keep_row) {
  SamplingParams params{vocabulary,
                        temperature,
                        top_p,
                        min_p,
                        top_k,
                        repetition_penalty,
                        ints_of(prompt_tokens),
                        presence_penalty,
                        frequency_penalty,
                        std::move(logit_bias),
                        mask_of(allowed),
                        top_logprobs,
                        candidates,
                        keep_row};
  params.check();
  new (place) SamplingParams(std::move(params));
}

// An empty list for each row would keep Python's garbage collector busy, so those are all ().
template <class Entry>
nb::list ragged(const std::vector<std::vector<Entry>>& rows) {
  nb::list lists;
  const nb::tuple none;
  for (const auto& row : rows) row.empty() ? lists.append(none) : lists.append(row);
  return lists;
}

auto sample_tokens(Cpu& cpu, Array2d<float, nb::c_contig> logits, std::vector<int> rows,
                   std::vector<std::shared_ptr<const SamplingParams>> params,
                   std::vector<uint64_t> seeds, std::vector<int> steps, std::vector<int> targets,
                   nb::sequence edits) {
  SamplingBatch batch{std::move(rows),  std::move(params),  std::move(seeds),
                      std::move(steps), std::move(targets), {}};
  for (nb::handle each : edits) batch.edits.push_back(edits_of(each));
  const Rows checked = rows_of(logits);
  SamplerOutput out = exclusively(cpu, [&] { return sample(cpu, checked, batch); });
  return nb::make_tuple(out.tokens, out.logprobs, out.log_normalisers, ragged(out.top),
                        ragged(out.candidates));
}

}  // namespace

NB_MODULE(_kernels, m) {
  // A daemon thread may still hold a model when the interpreter exits.
  nb::set_leak_warnings(false);
  m.attr("PAGE_SIZE") = kPageSize;
  m.attr("DELTA_STRIP") = kDeltaStrip;
  m.attr("MAX_SIZE") = kMaxSize;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  nb::class_<SamplingParams>(m, "NativeParams")
      .def("__init__", register_params, "vocabulary"_a, "temperature"_a, "top_k"_a, "top_p"_a,
           "min_p"_a, "repetition_penalty"_a, "prompt_tokens"_a, "presence_penalty"_a,
           "frequency_penalty"_a, "logit_bias"_a, "allowed"_a.none(), "top_logprobs"_a,
           "candidates"_a, "keep_row"_a);
  m.def("sample", sample_tokens, "cpu"_a, "logits"_a.noconvert(), "rows"_a, "params"_a, "seeds"_a,
        "steps"_a, "targets"_a, "edits"_a);

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float16", Dtype::kFloat16)
      .value("int8", Dtype::kInt8)
      .value("int4", Dtype::kInt4)
      .value("q4_0", Dtype::kQ4_0)
      .value("q5_0", Dtype::kQ5_0)
      .value("q5_1", Dtype::kQ5_1)
      .value("q8_0", Dtype::kQ8_0)
      .value("mxfp4", Dtype::kMxfp4)
      .value("q4_k", Dtype::kQ4_K)
      .value("q5_k", Dtype::kQ5_K)
      .value("q6_k", Dtype::kQ6_K);
  nb::enum_<Activation>(m, "NativeActivation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_silu", Activation::kClampedSilu);
  nb::enum_<Sees>(m, "NativeSees")
      .value("past", Sees::kPast)
      .value("all", Sees::kAll)
      .value("source", Sees::kSource);

  nb::class_<Cpu>(m, "Cpu").def(nb::init<const std::string&, int>());
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Cpu>, int, int, Dtype, bool>(), "cpu"_a, "outputs"_a,
           "inputs"_a, "dtype"_a, "gated"_a = false)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("fill", fill, "first"_a, "rows"_a.noconvert());
  nb::class_<Adapter>(m, "NativeAdapter")
      .def("__init__", pack_adapter, "cpu"_a, "dtype"_a, "changes"_a.noconvert())
      .def_prop_ro("bytes", &Adapter::bytes);
  nb::class_<KvLayout>(m, "KvLayout")
      .def(nb::init<const Cpu&, const std::vector<std::pair<int, int>>&, Dtype>())
      .def_ro("page_bytes", &KvLayout::counted_bytes);
  nb::class_<KvCache>(m, "KvCache").def(nb::init<const KvLayout&, int>());
  nb::class_<Experts>(m, "NativeExperts")
      .def(nb::init<Activation, int, bool>())
      .def("add", &Experts::add);
  nb::class_<Convolution>(m, "NativeConvolution").def(nb::init<int, Vector, Vector, bool>());
  nb::class_<DeltaRule>(m, "NativeDeltaRule").def(nb::init<int, int, int, Vector, Vector, bool>());
  nb::class_<StateCache>(m, "StateCache").def(nb::init<size_t, int>());
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Cpu>, std::shared_ptr<KvCache>>())
      .def_rw("profile", &Program::profile)
      .def_static("stride_for", Rows::stride_for)
      .def("buffer", recording(&Program::buffer))
      .def("embed", recording(&Program::embed))
      .def("norm", recording(&Program::norm))
      .def("linear", recording(&Program::linear))
      .def("turns", recording(&Program::turns))
      .def("rotary", recording(&Program::rotary))
      .def("attention", recording(&Program::attention))
      .def("experts", recording(&Program::experts))
      .def("convolve", recording(&Program::convolve))
      .def("delta_rule", recording(&Program::delta_rule))
      .def("multiply", recording(&Program::multiply))
      .def("cap", recording(&Program::cap))
      .def("add", recording(&Program::add))
      .def("scale", recording(&Program::scale))
      .def("store", recording(&Program::store))
      .def("select_rows", recording(&Program::select_rows))
      .def("run", run, "sequences"_a, "sources"_a.none(), "copies"_a, "logit_rows"_a, "output"_a,
           "result"_a.noconvert(), "states"_a = nb::none());
}

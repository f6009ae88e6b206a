// The extension's door. backends/native/_kernels.pyi describes it for Python.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "choose.h"
#include "program.h"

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

void fill(Matrix& matrix, int first, Array2d<nb::ro, nb::c_contig> rows) {
  const auto dtype = source_bytes(matrix.dtype) == 4 ? nb::dtype<float>() : nb::dtype<uint16_t>();
  require(rows.dtype() == dtype, "the rows have the wrong type");
  require(reinterpret_cast<uintptr_t>(rows.data()) % rows.itemsize() == 0,
          "the rows are unaligned");
  require(rows.shape(0) <= kMaxSize && rows.shape(1) == static_cast<size_t>(matrix.inputs),
          "the rows have the wrong shape");
  exclusively(*matrix.cpu, [&] { matrix.fill(first, rows.shape(0), rows.data()); });
}

void run(Program& program, const std::vector<Span>& spans, const Copies& copies,
         std::vector<int> selected, std::optional<int> output, Array2d<float, nb::c_contig> result,
         const std::vector<Source>& sources) {
  const Rows rows = rows_of(result);
  exclusively(*program.cpu,
              [&] { program.run(spans, sources, copies, std::move(selected), output, rows); });
}

using DrawFields = std::tuple<uint64_t, double, int, double, double, std::vector<int>, float,
                              std::vector<std::pair<int, float>>, std::optional<nb::bytes>>;

Draw to_draw(DrawFields& fields) {
  auto& [key, temperature, top_k, top_p, min_p, penalised, penalty, bias, allowed] = fields;
  std::optional<std::string> mask;
  if (allowed) mask.emplace(allowed->c_str(), allowed->size());
  return {key,     temperature,     top_p,          min_p, top_k, std::move(penalised),
          penalty, std::move(bias), std::move(mask)};
}

auto choose_tokens(Cpu& cpu, Array2d<float, nb::c_contig> logits, int vocabulary,
                   std::vector<std::tuple<int, int, int, std::optional<DrawFields>>> fields) {
  const Rows rows = rows_of(logits);
  require(static_cast<size_t>(vocabulary) <= rows.stride, "the logits are too narrow");
  std::vector<Query> queries;
  for (auto& [row, top, ranked, draw] : fields) {
    queries.push_back({row, top, ranked, draw ? std::optional(to_draw(*draw)) : std::nullopt});
  }
  std::vector<std::tuple<int, double, std::vector<int>, decltype(Choice::ranked)>> results;
  for (Choice& choice : exclusively(cpu, [&] { return choose(cpu, rows, vocabulary, queries); })) {
    results.emplace_back(choice.token, choice.log_normaliser, std::move(choice.top),
                         std::move(choice.ranked));
  }
  return results;
}

}  // namespace

NB_MODULE(_kernels, m) {
  // A daemon thread may still hold a model when the interpreter exits.
  nb::set_leak_warnings(false);
  m.attr("PAGE_SIZE") = kPageSize;
  m.attr("MAX_SIZE") = kMaxSize;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("choose", choose_tokens, "cpu"_a, "logits"_a.noconvert(), "vocabulary"_a, "queries"_a);

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float16", Dtype::kFloat16)
      .value("int8", Dtype::kInt8)
      .value("int4", Dtype::kInt4);
  nb::enum_<Activation>(m, "NativeActivation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu);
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
  nb::class_<KvLayout>(m, "KvLayout")
      .def(nb::init<const Cpu&, const std::vector<std::pair<int, int>>&, Dtype>())
      .def_ro("page_bytes", &KvLayout::counted_bytes);
  nb::class_<KvCache>(m, "KvCache").def(nb::init<const KvLayout&, int>());
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Cpu>, std::shared_ptr<KvCache>>())
      .def_static("stride_for", Program::stride_for)
      .def("buffer", recording(&Program::buffer))
      .def("embed", recording(&Program::embed))
      .def("norm", recording(&Program::norm))
      .def("linear", recording(&Program::linear))
      .def("turns", recording(&Program::turns))
      .def("rotary", recording(&Program::rotary))
      .def("attention", recording(&Program::attention))
      .def("add", recording(&Program::add))
      .def("scale", recording(&Program::scale))
      .def("store", recording(&Program::store))
      .def("select_rows", recording(&Program::select_rows))
      .def("run", run, "spans"_a, "copies"_a, "selected"_a, "output"_a, "result"_a.noconvert(),
           "sources"_a = std::vector<Source>());
}

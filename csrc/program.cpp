#include "program.h"

#include <chrono>
#include <cmath>
#include <cstring>
#include <utility>

namespace umbel {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

Program::Program(std::shared_ptr<Cpu> owner, std::shared_ptr<KvCache> cache)
    : cpu(std::move(owner)), cache_(std::move(cache)) {
  require(cpu && cache_, "a program needs a Cpu and a cache");
}

int Program::buffer(int width, bool selected) {
  buffers_.push_back({checked_size(width), selected, {}, {}});
  return buffers_.size() - 1;
}

const Program::Buffer& Program::checked(int buffer) const {
  require(static_cast<size_t>(buffer) < buffers_.size(), "there is no such buffer");
  return buffers_[buffer];
}

void Program::expect(View view, int expected_width, bool selected) const {
  const auto [number, first, width] = view;
  const Buffer& buffer = checked(number);
  require(first >= 0 && width >= 1 && width <= buffer.width - first, "a view leaves its buffer");
  require(width == expected_width, "an operand has the wrong width");
  require(buffer.selected == selected, "an operand has the wrong rows");
}

Rows Program::rows_of(View view) const {
  Rows rows = buffers_[std::get<0>(view)].rows;
  rows.data += std::get<1>(view);
  return rows;
}

template <class Body>
void Program::record_rowwise(int out, Body body) {
  const int width = checked(out).width;
  operations_.push_back({"rowwise", out, [this, width, body](const Step& step, Rows y) {
                           cpu->for_rows(y.count, width, [&](int row) { body(step, row, y[row]); });
                         }});
}

void Program::embed(int out, std::shared_ptr<Matrix> table, bool by_position) {
  require(table->cpu == cpu, "the matrix belongs to another Cpu");
  expect({out, 0, checked(out).width}, table->inputs, false);
  int& limit = by_position ? position_limit_ : token_limit_;
  limit = std::min(limit, table->outputs);
  record_rowwise(out, [table, by_position](const Step& step, int row, float* y) {
    table->unpack(by_position ? step.positions[row] : step.tokens[row], y);
  });
}

void Program::norm(int out, View x, Vector gain, std::optional<Vector> bias, float epsilon,
                   bool centre) {
  const size_t width = checked(out).width;
  expect(x, width, checked(out).selected);
  const size_t size = checked_size(gain.size());
  require(width % size == 0 && (!bias || bias->size() == size), "a norm has the wrong width");
  record_rowwise(out, [=](const Step&, int row, float* y) {
    for (size_t head = 0; head < width; head += size) {
      cpu->kernels.norm(rows_of(x)[row] + head, gain.data(), bias ? bias->data() : nullptr,
                        y + head, size, epsilon, centre);
    }
  });
}

void Program::linear(int out, View x, std::shared_ptr<Matrix> weights, std::optional<Vector> bias,
                     std::optional<int> residual, std::optional<Activation> activation) {
  require(weights->cpu == cpu, "the matrix belongs to another Cpu");
  const bool selected = checked(out).selected;
  expect(x, weights->inputs, selected);
  for (int buffer : {out, residual.value_or(out)}) {
    expect({buffer, 0, checked(buffer).width}, weights->width(), selected);
  }
  require(activation ? !residual : !weights->gated,
          "a gate needs an activation, and that adds nothing");
  const Vector offsets = bias ? weights->arrange(*bias) : Vector();
  Finish finish = residual ? Finish::kAdd : Finish::kKeep;
  if (activation) finish = weights->gated ? Finish::kGate : Finish::kActivate;
  const size_t next = matrices_.size() + 1;
  matrices_.push_back(weights.get());
  const auto apply = [=](const Step& step, Rows y) {
    const auto* terms = low_rank_.begin(step.adapters(selected), *weights, rows_of(x));
    Matrix::apply({{weights.get(), offsets.empty() ? nullptr : offsets.data(), 0, y.count}},
                  rows_of(x), nullptr,
                  {residual ? buffers_[*residual].rows.data : nullptr, finish,
                   activation.value_or(Activation{}), matrices_[next % matrices_.size()], terms},
                  y);
  };
  operations_.push_back({"linear", out, apply});
}

void Program::turns(int out, Vector frequencies, float amplitude) {
  const int pairs = frequencies.size();
  expect({out, 0, checked(out).width}, 2 * pairs, false);
  record_rowwise(out, [=](const Step& step, int row, float* y) {
    for (int i = 0; i < pairs; i++) {
      const float angle =
          step.positions[row] * frequencies[i];  // in float32, as models are trained
      y[i] = std::cos(angle) * amplitude;
      y[pairs + i] = std::sin(angle) * amplitude;
    }
  });
}

void Program::rotary(int out, View x, View turns, int head_size) {
  const int width = checked(out).width, pairs = std::get<2>(turns) / 2;
  expect(x, width, checked(out).selected);
  expect(turns, 2 * pairs, checked(out).selected);
  require(head_size >= 2 * pairs && width % head_size == 0, "the head size does not fit");
  record_rowwise(out, [=](const Step&, int row, float* y) {
    for (int head = 0; head < width; head += head_size) {
      cpu->kernels.rotate(rows_of(x)[row] + head, rows_of(turns)[row], y + head, head_size, pairs);
    }
  });
}

void Program::store(View k, View v, int layer) {
  for (View view : {k, v}) expect(view, cache_->layout.layer(layer).row_width, false);
  operations_.push_back({"store", std::get<0>(k), [=](const Step& step, Rows) {
                           cache_->write(*cpu, step, layer, rows_of(k), rows_of(v));
                         }});
}

void Program::attention(int out, View q, int layer, float scale, Sees sees,
                        std::optional<int> window, std::vector<Vector> bias, float cap,
                        Vector sinks) {
  const KvLayer& layout = cache_->layout.layer(layer);
  const int width = checked(out).width;
  require(width % layout.row_width == 0, "query heads must be a multiple of KV heads");
  require(!checked(out).selected, "attention needs every row");
  expect(q, width, false);
  const int reach = bias.empty() ? 0 : checked_size(bias[0].size()) / 2;
  AttentionSettings settings{
      layer, width / layout.row_width, scale, sees, checked_size(window.value_or(kMaxSize)),
      {},    reach + kPageSize,        cap,   sinks};
  require(sinks.empty() || sinks.size() * layout.head_size == size_t(width),
          "each head needs a sink");
  for (const Vector& head : bias) {
    require(head.size() == size_t{2} * reach + 1 && bias.size() * layout.head_size == size_t(width),
            "the position bias has the wrong shape");
    settings.bias.insert(settings.bias.end(), kPageSize, head.front());
    settings.bias.insert(settings.bias.end(), head.begin(), head.end());
    settings.bias.insert(settings.bias.end(), kPageSize - 1, head.back());
  }
  operations_.push_back({"attention", out, [=](const Step& step, Rows y) {
                           cache_->attend(*cpu, step, settings, rows_of(q), y);
                         }});
}

void Program::experts(int out, View x, View logits, Experts layer) {
  const int width = checked(out).width, count = std::get<2>(logits);
  expect(x, width, checked(out).selected);
  expect(logits, count, checked(out).selected);
  layer.check(*cpu, width, count);
  const size_t next = matrices_.size();
  require(next > 0, "experts need a router");
  operations_.push_back({"experts", out, [=](const Step&, Rows y) {
                           layer.apply(rows_of(x), rows_of(logits),
                                       matrices_[next % matrices_.size()], expert_rows_, y);
                         }});
}

void Program::use(const StateCache& states, size_t offset, size_t floats) {
  require(offset <= states.floats && floats <= states.floats - offset, "a state leaves its slot");
  slot_limit_ = slot_limit_ ? std::min(slot_limit_, states.slots) : states.slots;
}

void Program::convolve(int out, View x, Convolution layer, std::shared_ptr<StateCache> states,
                       size_t offset) {
  for (View view : {x, View{out, 0, checked(out).width}}) expect(view, layer.width, false);
  use(*states, offset, layer.floats());
  operations_.push_back({"convolve", out, [=](const Step& step, Rows y) {
                           states->convolve(*cpu, step, layer, offset, rows_of(x), y);
                         }});
}

void Program::delta_rule(int out, View qkv, View a, View b, DeltaRule layer,
                         std::shared_ptr<StateCache> states, size_t offset) {
  const int values = layer.heads * layer.value_size;
  expect({out, 0, checked(out).width}, values, false);
  expect(qkv, 2 * layer.key_heads * layer.key_size + values, false);
  for (View view : {a, b}) expect(view, layer.heads, false);
  use(*states, offset, layer.floats());
  operations_.push_back({"delta_rule", out, [=](const Step& step, Rows y) {
                           states->delta_rule(*cpu, step, layer, offset, rows_of(qkv), rows_of(a),
                                              rows_of(b), y);
                         }});
}

void Program::multiply(int out, View a, View b, std::optional<Activation> activation) {
  const int width = checked(out).width, columns = std::get<2>(a) == 1 ? 1 : width;
  expect(a, columns, checked(out).selected);
  expect(b, width, checked(out).selected);
  record_rowwise(out, [=](const Step&, int row, float* y) {
    const float* factors = rows_of(a)[row];
    if (activation) cpu->kernels.activate(std::exchange(factors, y), *activation, y, columns);
    if (columns == 1) return cpu->kernels.scale(rows_of(b)[row], *factors, y, width);
    cpu->kernels.multiply(factors, rows_of(b)[row], y, width);
  });
}

void Program::cap(int out, View x, float limit) {
  const int width = checked(out).width;
  expect(x, width, checked(out).selected);
  record_rowwise(out, [=](const Step&, int row, float* y) {
    cpu->kernels.cap(rows_of(x)[row], limit, y, width);
  });
}

void Program::add(int out, View a, View b) {
  const int width = checked(out).width;
  expect(a, width, checked(out).selected);
  expect(b, width, checked(out).selected);
  record_rowwise(out, [=](const Step&, int row, float* y) {
    cpu->kernels.add(rows_of(a)[row], rows_of(b)[row], y, width);
  });
}

void Program::scale(int out, View x, float factor) {
  const int width = checked(out).width;
  expect(x, width, checked(out).selected);
  record_rowwise(out, [=](const Step&, int row, float* y) {
    cpu->kernels.scale(rows_of(x)[row], factor, y, width);
  });
}

void Program::select_rows(int out, View x) {
  const int width = checked(out).width;
  expect(x, width, false);
  require(checked(out).selected, "the output must be a buffer of selected rows");
  record_rowwise(out, [=](const Step& step, int row, float* y) {
    memcpy(y, rows_of(x)[step.selected[row]], width * sizeof(float));
  });
}

void Program::run(const Batch& batch, std::optional<int> output, Rows result) {
  const Step step(batch, cache_->pages, slot_limit_);
  for (int token : step.tokens) require(token >= 0 && token < token_limit_, "unknown token id");
  for (int position : step.positions) require(position < position_limit_, "unknown position");
  for (const AdapterRows& rows : batch.adapters) {
    require(rows.adapter->cpu == cpu, "the adapter belongs to another Cpu");
  }
  require(!output || result.stride == Rows::stride_for(checked(*output).width),
          "the result has the wrong width");
  for (Buffer& buffer : buffers_) {
    const int count = buffer.selected ? step.selected.size() : step.tokens.size();
    const size_t stride = Rows::stride_for(buffer.width);
    require(count * stride >> 31 == 0, "the batch is too large");
    const bool is_output = output && &buffer == &buffers_[*output];
    require(!is_output || result.count >= count, "the result has too few rows");
    buffer.rows = {is_output ? result.data : buffer.memory.reserve(count * stride), stride, count};
  }
  cache_->copy_pages(*cpu, batch.copies);
  for (const Operation& operation : operations_) {
    const Rows out = buffers_[operation.out].rows;
    if (out.count == 0) continue;
    const auto start = profile ? Clock::now() : Clock::time_point();
    operation.run(step, out);
    if (profile) (*profile)[operation.kind] += Seconds(Clock::now() - start).count();
  }
}

}  // namespace umbel

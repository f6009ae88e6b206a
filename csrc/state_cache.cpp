#include "state_cache.h"

#include <cmath>
#include <cstring>

namespace umbel {

Convolution::Convolution(int channels, std::vector<float> by_tap, std::vector<float> offsets,
                         bool activates)
    : width(checked_size(channels)),
      taps(checked_size(by_tap.size() / width)),
      weights(std::move(by_tap)),
      bias(std::move(offsets)),
      silu(activates) {
  require(taps <= kMaxTaps && weights.size() == size_t{1} * taps * width &&
              (bias.empty() || bias.size() == static_cast<size_t>(width)),
          "a convolution has the wrong shape");
}

DeltaRule::DeltaRule(int key_head_count, int key_width, int value_width, std::vector<float> rates,
                     std::vector<float> shifts, bool in_turn)
    : heads(checked_size(rates.size())),
      key_heads(checked_size(key_head_count)),
      key_size(checked_size(key_width)),
      value_size(checked_size(value_width)),
      strips(divide_up(value_size, kDeltaStrip)),
      log_rates(std::move(rates)),
      offsets(std::move(shifts)),
      tiled(in_turn) {
  require(heads % key_heads == 0 && offsets.size() == log_rates.size() &&
              size_t{1} * heads * std::max(key_size, value_size) <= kMaxSize,
          "a delta rule has the wrong shape");
}

StateCache::StateCache(size_t slot_floats, int slot_count)
    : floats(slot_floats),
      slots(checked_size(slot_count)),
      memory_(checked_product(checked_product(std::max<size_t>(floats, 1), sizeof(float)), slots),
              true) {}

void StateCache::convolve(Cpu& cpu, const Step& step, const Convolution& layer, size_t offset,
                          Rows x, Rows out) {
  const int width = layer.width, kept = layer.taps - 1;
  const size_t sequences = step.starts.size() - 1, bytes = layer.floats() * sizeof(float);
  // A copy, since a sequence may write the slot that it reads.
  float* before = cpu.scratch.reserve(checked_product(sequences, layer.floats()));
  cpu.for_rows(sequences, width, [&](size_t sequence) {
    float* own = before + sequence * layer.floats();
    const int slot = step.states->reads[sequence];
    slot < 0 ? memset(own, 0, bytes) : memcpy(own, at(slot, offset), bytes);
  });
  cpu.for_rows(x.count, width, [&](int row) {
    const size_t sequence = step.owners[row];
    ConvolutionTask task{{},
                         layer.weights.data(),
                         layer.bias.empty() ? nullptr : layer.bias.data(),
                         out[row],
                         width,
                         layer.taps,
                         layer.silu};
    for (int tap = 0; tap <= kept; tap++) {
      const int from = row - kept + tap, ahead = from - step.starts[sequence];
      task.inputs[tap] = ahead >= 0 ? x[from] : before + ((sequence + 1) * kept + ahead) * width;
    }
    cpu.kernels.convolve(task);
    const int slot = step.states->writes[row];
    for (int tap = 0; slot >= 0 && tap < kept; tap++) {
      memcpy(at(slot, offset) + size_t{1} * tap * width, task.inputs[tap + 1],
             width * sizeof(float));
    }
  });
}

void StateCache::delta_rule(Cpu& cpu, const Step& step, const DeltaRule& layer, size_t offset,
                            Rows qkv, Rows a, Rows b, Rows out) {
  const int size = layer.key_size, keys = layer.key_heads * size;
  // x / sqrt(sum of squares + 1e-6) is an RMS norm with these gains. Queries are also scaled.
  const std::vector<float> query_gain(size, 1.f / size), key_gain(size, 1 / std::sqrt(1.f * size));
  const size_t head_floats = layer.strips * layer.strip_floats();
  const size_t own_floats = head_floats + round_up(2 * size, kMaxLanes);
  float* scratch = cpu.scratch.reserve(checked_product(own_floats, cpu.pool().size()));

  cpu.share_out((step.starts.size() - 1) * layer.heads, [&](int task, int thread, bool) {
    const int sequence = task / layer.heads, head = task % layer.heads;
    const int key_head =
        layer.tiled ? head % layer.key_heads : head / (layer.heads / layer.key_heads);
    float *running = scratch + thread * own_floats, *query = running + head_floats;
    float* key = query + size;
    const auto state_in = [&](int slot) {
      return slot < 0 ? running : at(slot, offset + head * head_floats);
    };
    const float* before = state_in(step.states->reads[sequence]);
    if (before == running) memset(running, 0, head_floats * sizeof(float));
    const float speed = std::exp(layer.log_rates[head]);
    for (int row = step.starts[sequence]; row < step.starts[sequence + 1]; row++) {
      const float* own = qkv[row] + key_head * size;
      cpu.kernels.norm(own, query_gain.data(), nullptr, query, size, 1e-6f / size, false);
      cpu.kernels.norm(own + keys, key_gain.data(), nullptr, key, size, 1e-6f / size, false);
      const float z = a[row][head] + layer.offsets[head];
      const float decay = std::exp(-speed * (z > 20 ? z : std::log1p(std::exp(z))));
      const float rate = 1 / (1 + std::exp(-b[row][head]));
      float* after = state_in(step.states->writes[row]);
      for (int strip = 0; strip < layer.strips; strip++) {
        const size_t first = head * layer.value_size + strip * kDeltaStrip;
        const size_t count = std::min(kDeltaStrip, layer.value_size - strip * kDeltaStrip);
        const size_t part = strip * layer.strip_floats();
        float value[kDeltaStrip] = {}, output[kDeltaStrip];
        std::copy_n(qkv[row] + 2 * keys + first, count, value);
        cpu.kernels.delta_rule(
            {query, key, value, before + part, after + part, output, size, decay, rate});
        std::copy_n(output, count, out[row] + first);
      }
      before = after;
    }
  });
}

}  // namespace umbel

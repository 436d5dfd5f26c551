#include "predictor.h"

#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace et = executorch::runtime;
using executorch::aten::ScalarType;

namespace {

constexpr char kMethod[] = "L1";
constexpr float kHidden = -1e4f;
constexpr size_t kScratchBytes = 4 << 20;
const std::string kFix = " Use the .pte of a code-predictor release.";

// The compiler makes SSE or NEON of this. Four sums at once hide the latency of each.
typedef float Lanes __attribute__((vector_size(16), aligned(4), may_alias));

float dot(const float* a, const float* b, size_t count) {
  Lanes sums[4] = {};
  size_t at = 0;
  for (; at + 16 <= count; at += 16) {
    for (size_t i = 0; i < 4; ++i) {
      sums[i] += reinterpret_cast<const Lanes*>(a + at)[i] * reinterpret_cast<const Lanes*>(b + at)[i];
    }
  }
  const Lanes sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = (sum[0] + sum[1]) + (sum[2] + sum[3]);
  for (; at < count; ++at) total += a[at] * b[at];
  return total;
}

// The first row with the highest score; -1 if any score is not finite.
int32_t best_row(const float* head, size_t rows, const float* hidden, size_t width) {
  int32_t best = -1;
  float highest = -INFINITY;
  for (size_t row = 0; row < rows; ++row) {
    const float score = dot(head + row * width, hidden, width);
    if (!std::isfinite(score)) return -1;
    if (score > highest) highest = score, best = static_cast<int32_t>(row);
  }
  return best;
}

// Empty unless it is a float32 tensor.
Shape shape_of(const et::Result<et::TensorInfo>& info) {
  if (!info.ok() || info->scalar_type() != ScalarType::Float) return {};
  return Shape(info->sizes().begin(), info->sizes().end());
}

}  // namespace

Predictor::Predictor(const std::string& program, const std::string& host_folder)
    : file_(program),
      heads_(host_folder + "/heads.npy", 3),
      tables_(host_folder + "/embeddings.npy", 3),
      cos_(host_folder + "/cos.npy", 2),
      sin_(host_folder + "/sin.npy", 2),
      loader_(file_.data, file_.size),
      scratch_(kScratchBytes),
      scratch_memory_(kScratchBytes, scratch_.data()) {
  et::runtime_init();
  auto loaded = et::Program::load(&loader_, et::Program::Verification::InternalConsistency);
  if (!loaded.ok()) throw Refusal(program, "is not a whole ExecuTorch program." + kFix);
  program_.emplace(std::move(*loaded));
  const auto meta = program_->method_meta(kMethod);
  if (!meta.ok()) throw Refusal(program, "has no method L1." + kFix);
  check(*meta);
  load(*meta);
  const std::vector<float> frame(2 * width(), 0.1f);
  std::vector<int32_t> trial(codes());
  if (!predict(frame.data(), trial.data())) throw Refusal(program, "fails on a trial frame." + kFix);
}

void Predictor::check(const et::MethodMeta& meta) {
  if (meta.num_inputs() != kInputs || meta.num_outputs() != 3) {
    throw Refusal(file_.path, "does not have six inputs and three outputs." + kFix);
  }
  cache_ = shape_of(meta.input_tensor_meta(kKeys));
  const Shape x = shape_of(meta.input_tensor_meta(kX)), hidden = shape_of(meta.output_tensor_meta(0));
  const Shape rotary = shape_of(meta.input_tensor_meta(kCos));
  if (cache_.size() != 4 || x.size() != 3 || hidden.size() != 3 || rotary.size() != 3 || cache_[2] < 2) {
    throw Refusal(file_.path, "does not take float32 embeddings, caches and rotary rows." + kFix);
  }
  const size_t slots = cache_[2];
  const Shape entry = {cache_[0], cache_[1], 1, cache_[3]}, row = {1, 1, rotary[2]};
  const Shape inputs[] = {{1, 1, x[2]}, {1, 1, 1, slots}, cache_, cache_, row, row};
  const Shape outputs[] = {{1, 1, hidden[2]}, entry, entry};
  for (size_t i = 0; i < kInputs + 3; ++i) {
    const bool is_input = i < kInputs;
    const Shape found = shape_of(is_input ? meta.input_tensor_meta(i) : meta.output_tensor_meta(i - kInputs));
    const Shape& wanted = is_input ? inputs[i] : outputs[i - kInputs];
    if (found != wanted) throw Refusal(file_.path, "has " + shown(found) + " in place of " + shown(wanted) + "." + kFix);
  }
  tables_.expect({slots - 1, tables_.shape[1], x[2]});
  heads_.expect({slots - 1, tables_.shape[1], hidden[2]});
  cos_.expect({slots, rotary[2]});
  sin_.expect({slots, rotary[2]});
}

void Predictor::load(const et::MethodMeta& meta) {
  for (size_t i = 0; i < meta.num_memory_planned_buffers(); ++i) {
    arenas_.emplace_back(meta.memory_planned_buffer_size(i).get());
    spans_.emplace_back(arenas_.back().data(), arenas_.back().size());
  }
  planned_memory_.emplace(et::Span<et::Span<uint8_t>>(spans_.data(), spans_.size()));
  memory_.emplace(&method_memory_, &*planned_memory_, &scratch_memory_);
  auto loaded = program_->load_method(kMethod, &*memory_);
  if (!loaded.ok()) throw Refusal(file_.path, "is cut short, or needs a backend other than XNNPACK." + kFix);
  method_.emplace(std::move(*loaded));
  for (size_t i = 0; i < kInputs; ++i) {
    Input& input = inputs_[i];
    const Shape shape = shape_of(meta.input_tensor_meta(i));
    size_t count = 1;
    input.sizes.assign(shape.begin(), shape.end());
    input.strides.resize(shape.size());
    for (size_t axis = shape.size(); axis-- > 0; count *= shape[axis]) input.strides[axis] = count;
    for (size_t axis = 0; axis < shape.size(); ++axis) input.order.push_back(axis);
    input.values.resize(count);
    input.tensor.emplace(
        ScalarType::Float, shape.size(), input.sizes.data(), input.values.data(), input.order.data(),
        input.strides.data());
  }
}

// Runs one position, writes its keys and values into the cache, and gives its hidden state, or null.
const float* Predictor::step(const float* x, size_t position) {
  const size_t slots = cache_[2], size = cache_[3], rotary = cos_.shape[1];
  std::copy_n(x, width(), inputs_[kX].values.data());
  std::copy_n(cos_.values + position * rotary, rotary, inputs_[kCos].values.data());
  std::copy_n(sin_.values + position * rotary, rotary, inputs_[kSin].values.data());
  for (size_t i = 0; i < kInputs; ++i) {
    if (method_->set_input(executorch::aten::Tensor(&*inputs_[i].tensor), i) != et::Error::Ok) return nullptr;
  }
  if (method_->execute() != et::Error::Ok) return nullptr;
  for (size_t side = 0; side < 2; ++side) {
    const float* entries = method_->get_output(1 + side).toTensor().const_data_ptr<float>();
    float* cache = inputs_[kKeys + side].values.data();
    for (size_t head = 0; head < cache_[0] * cache_[1]; ++head) {
      std::copy_n(entries + head * size, size, cache + (head * slots + position) * size);
    }
  }
  inputs_[kMask].values[position] = 0;
  return method_->get_output(0).toTensor().const_data_ptr<float>();
}

bool Predictor::predict(const float* frame, int32_t* result) {
  if (!std::all_of(frame, frame + 2 * width(), [](float value) { return std::isfinite(value); })) return false;
  // Hiding the cache is not enough: a NaN from an earlier frame would come through the mask.
  for (Slot slot : {kMask, kKeys, kValues}) {
    std::fill(inputs_[slot].values.begin(), inputs_[slot].values.end(), slot == kMask ? kHidden : 0);
  }
  if (!step(frame, 0)) return false;
  const size_t rows = heads_.shape[1], hidden_width = heads_.shape[2];
  const float* x = frame + width();
  for (size_t i = 0; i < codes(); ++i) {
    const float* hidden = step(x, i + 1);
    result[i] = hidden ? best_row(heads_.values + i * rows * hidden_width, rows, hidden, hidden_width) : -1;
    if (result[i] < 0) return false;
    x = tables_.values + (i * rows + result[i]) * width();
  }
  return true;
}

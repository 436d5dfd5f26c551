// One frame of a code predictor: the .pte's steps, and the heads and tables around them.
#pragma once

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/runtime/executor/method.h>
#include <executorch/runtime/executor/program.h>

#include <array>
#include <cstdint>
#include <optional>

#include "arrays.h"

class Predictor {
 public:
  // Throws a Refusal unless all files fit together and a trial frame runs.
  Predictor(const std::string& program, const std::string& host_folder);

  size_t width() const { return tables_.shape[2]; }
  size_t codes() const { return heads_.shape[0]; }

  // `frame` is 2 x width. False if a step fails or is not finite; `codes` then means nothing. It allocates nothing.
  bool predict(const float* frame, int32_t* codes);

 private:
  enum Slot { kX, kMask, kKeys, kValues, kCos, kSin, kInputs };

  struct Input {
    std::vector<float> values;
    std::vector<int32_t> sizes;
    std::vector<uint8_t> order;
    std::vector<int32_t> strides;
    std::optional<executorch::aten::TensorImpl> tensor;
  };

  void check(const executorch::runtime::MethodMeta& meta);
  void load(const executorch::runtime::MethodMeta& meta);
  const float* step(const float* x, size_t position);

  MappedFile file_;
  Array heads_, tables_, cos_, sin_;
  executorch::extension::BufferDataLoader loader_;
  std::optional<executorch::runtime::Program> program_;
  executorch::extension::MallocMemoryAllocator method_memory_;
  std::vector<std::vector<uint8_t>> arenas_;
  std::vector<executorch::runtime::Span<uint8_t>> spans_;
  std::optional<executorch::runtime::HierarchicalAllocator> planned_memory_;
  std::vector<uint8_t> scratch_;
  executorch::runtime::MemoryAllocator scratch_memory_;
  std::optional<executorch::runtime::MemoryManager> memory_;
  std::optional<executorch::runtime::Method> method_;
  std::array<Input, kInputs> inputs_;
  Shape cache_;  // layers, heads, slots, size
};

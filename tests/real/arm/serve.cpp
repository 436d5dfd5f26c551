// Serves calls of one artifact on standard input and output, so that a host on this machine can use another CPU's runtime.
// A call is "function count", and each tensor is "name type rank sizes... bytes", a line break, and its bytes.
#include <iostream>
#include <string>
#include <vector>

struct Array {
  std::string name;
  int type;  // The runtime's own number for it.
  std::vector<int64_t> shape;
  std::string bytes;
};

#ifdef ONNX
#include <onnxruntime_cxx_api.h>

class Engine {
 public:
  explicit Engine(const char* path) : session_(environment_, path, one_thread()) {}

  std::vector<std::string> run(const std::string&, std::vector<Array>& inputs) {
    auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
    Ort::IoBinding binding(session_);
    std::vector<Ort::Value> values;
    for (auto& x : inputs) {
      auto type = static_cast<ONNXTensorElementDataType>(x.type);
      values.push_back(
          Ort::Value::CreateTensor(memory, x.bytes.data(), x.bytes.size(), x.shape.data(), x.shape.size(), type));
      binding.BindInput(x.name.c_str(), values.back());
    }
    for (const auto& name : session_.GetOutputNames()) binding.BindOutput(name.c_str(), memory);
    session_.Run(Ort::RunOptions(), binding);
    std::vector<std::string> outputs;
    for (auto& y : binding.GetOutputValues()) {
      outputs.emplace_back(static_cast<const char*>(y.GetTensorRawData()), y.GetTensorSizeInBytes());
    }
    return outputs;
  }

 private:
  static Ort::SessionOptions one_thread() {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    return options;
  }

  Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR};
  Ort::Session session_;
};
#else
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

class Engine {
 public:
  explicit Engine(const char* path) : module_(path) {}

  std::vector<std::string> run(const std::string& function, std::vector<Array>& inputs) {
    std::vector<executorch::extension::TensorPtr> tensors;
    std::vector<executorch::runtime::EValue> values;
    for (auto& x : inputs) {
      auto type = static_cast<executorch::aten::ScalarType>(x.type);
      tensors.push_back(executorch::extension::from_blob(x.bytes.data(), {x.shape.begin(), x.shape.end()}, type));
      values.emplace_back(tensors.back());
    }
    auto result = module_.execute(function, values);
    if (!result.ok()) throw std::runtime_error("The call failed.");
    std::vector<std::string> outputs;
    for (auto& y : *result) outputs.emplace_back(y.toTensor().const_data_ptr<char>(), y.toTensor().nbytes());
    return outputs;
  }

 private:
  executorch::extension::Module module_;
};
#endif

int main(int, char** arguments) {
  Engine engine(arguments[1]);
  std::string function;
  for (size_t count, rank, size; std::cin >> function >> count;) {
    std::vector<Array> inputs(count);
    for (auto& x : inputs) {
      std::cin >> x.name >> x.type >> rank;
      x.shape.resize(rank);
      for (auto& each : x.shape) std::cin >> each;
      std::cin >> size;
      x.bytes.resize(size);
      std::cin.ignore().read(x.bytes.data(), size);
    }
    for (const auto& bytes : engine.run(function, inputs)) std::cout << bytes.size() << '\n' << bytes << std::flush;
  }
}

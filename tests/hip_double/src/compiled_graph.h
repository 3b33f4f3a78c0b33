// Runs a whole graph through an inner CPU session, directly on the bound buffers.
#pragma once

#include <chrono>
#include <map>

#include "device_memory.h"
#include "run_facts.h"
#include "stream.h"

class CompiledGraph : public OrtNodeComputeInfo {
 public:
  CompiledGraph(const std::string& model, Ort::ConstNode fused_node)
      : OrtNodeComputeInfo{},
        session_(OpenOnCpu(model)),
        input_names_(NamesOf(fused_node.GetInputs())),
        fails_silently_(!Fact(kFailsSilently).empty()),
        miscomputes_(!Fact(kMiscomputes).empty()),
        tuned_matmuls_(Fact(kTunes)) {
    for (const auto& name : NamesOf(fused_node.GetOutputs())) {
      outputs_.push_back({name, Fact(kPastOf + name), Fact(kViewOf + name)});
    }
    ort_version_supported = ORT_API_VERSION;
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return AsStatus([&] {
        const auto started = std::chrono::steady_clock::now();
        static_cast<CompiledGraph*>(self)->Run(Ort::KernelContext(context));
        SlowDown(started);
      });
    };
  }

 private:
  struct Output {
    std::string name;
    std::string past;     // For a present that may be in place: the input whose shape it takes.
    std::string view_of;  // The input that it merely passes through.
  };
  using Inputs = std::map<std::string, Ort::ConstValue>;

  // A slower build, for `genloop compare` to catch, spins for a share of each run's time.
  static void SlowDown(std::chrono::steady_clock::time_point started) {
    const auto ended = std::chrono::steady_clock::now();
    const auto until = ended + (ended - started) * SLOWDOWN_PERCENT / 100;
    while (std::chrono::steady_clock::now() < until) continue;
  }

  static Ort::Session OpenOnCpu(const std::string& model) {
    // This is the host's environment, with one more reference until the function returns.
    Ort::Env environment(ORT_LOGGING_LEVEL_WARNING, "hip_double");
    Ort::SessionOptions options;
    options.SetGraphOptimizationLevel(ORT_DISABLE_ALL).SetIntraOpNumThreads(1);
    options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);  // Errors reach the outer session.
    return Ort::Session(environment, model.data(), model.size(), options);
  }

  std::string Fact(const std::string& key) const {
    Ort::AllocatorWithDefaultOptions allocator;
    const auto metadata = session_.GetModelMetadata();
    const auto value = metadata.LookupCustomMetadataMapAllocated(key.c_str(), allocator);
    return value ? value.get() : "";
  }

  template <typename Tensor>
  static Shape ShapeOf(const Tensor& tensor) {
    return tensor.GetTensorTypeAndShapeInfo().GetShape();
  }

  // The same bytes, declared as CPU memory so that the inner session does not copy them.
  template <typename Tensor>
  Ort::Value CpuView(const Tensor& tensor) const {
    const Span span = Span::Of(tensor);
    const Shape shape = ShapeOf(tensor);
    return Ort::Value::CreateTensor(cpu_, const_cast<char*>(span.begin), span.size, shape.data(),
                                    shape.size(),
                                    tensor.GetTensorTypeAndShapeInfo().GetElementType());
  }

  Inputs CheckedInputs(Ort::KernelContext context) const {
    Inputs inputs;
    for (size_t i = 0; i < input_names_.size(); ++i) {
      const Ort::ConstValue tensor = context.GetInput(i);
      device_memory.RequireAllocated(Span::Of(tensor), "the input " + input_names_[i]);
      inputs.emplace(input_names_[i], tensor);
    }
    return inputs;
  }

  Ort::UnownedValue CheckedOutput(Ort::KernelContext context, size_t index, const Shape& shape,
                                  const Inputs& inputs) const {
    const Output& output = outputs_[index];
    const std::string label = "the output " + output.name;
    if (!output.view_of.empty()) Fatal(label + " merely passes " + output.view_of + " through");
    Ort::UnownedValue tensor(nullptr);
    try {
      tensor = context.GetOutput(index, shape);
    } catch (const Ort::Exception& error) {
      Fatal(label + " was bound with the wrong shape: " + error.what());
    }
    const Span span = Span::Of(tensor);
    device_memory.RequireAllocated(span, label);
    for (const auto& [name, input] : inputs) {
      const bool in_place = name == output.past && span.begin == Span::Of(input).begin;
      if (!in_place && span.Overlaps(Span::Of(input))) Fatal(label + " overlaps the input " + name);
    }
    return tensor;
  }

  bool IsRaggedAndUnfused(const Inputs& inputs) const {
    for (const auto& [name, tensor] : inputs) {
      if (Fact(kUnfused + name).empty()) continue;
      const int32_t* lengths = tensor.GetTensorData<int32_t>();
      const int64_t count = Span::Of(tensor).size / sizeof(int32_t);
      if (std::count(lengths, lengths + count, lengths[0]) != count) return true;
    }
    return false;
  }

  // Quantised matmuls are tuned once in a process for each number of rows that they meet.
  void Tune(const Inputs& inputs) const {
    static std::set<std::pair<std::string, int64_t>> tuned;  // Guarded by the ledger's lock.
    for (const auto& [name, tensor] : inputs) {
      if (tuned_matmuls_.empty() || name.find("input_ids") == std::string::npos) continue;
      const int64_t rows = tensor.GetTensorTypeAndShapeInfo().GetElementCount();
      Count([&](Counts& counts) { counts.tunings += tuned.emplace(tuned_matmuls_, rows).second; });
    }
  }

  void Run(Ort::KernelContext context) {
    if (!stream.IsIdle()) Fatal("a run began while genloop's own kernels were running");
    const Inputs inputs = CheckedInputs(context);
    const bool fails = StartRun() || fails_silently_ || IsRaggedAndUnfused(inputs);
    Tune(inputs);
    Ort::IoBinding binding(session_);
    for (const auto& [name, tensor] : inputs) binding.BindInput(name.c_str(), CpuView(tensor));

    // Only a present's shape is known beforehand; the inner session allocates other outputs.
    // A failing run is computed all the same, into scratch, to learn their shapes.
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Output& output = outputs_[i];
      binding.BindOutput(output.name.c_str(), cpu_);
      if (output.past.empty()) continue;
      const auto present = CheckedOutput(context, i, ShapeOf(inputs.at(output.past)), inputs);
      if (!fails) binding.BindOutput(output.name.c_str(), CpuView(present));
    }
    session_.Run(Ort::RunOptions(), binding);

    const std::vector<Ort::Value> results = binding.GetOutputValues();
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (!outputs_[i].past.empty()) continue;
      auto tensor = CheckedOutput(context, i, ShapeOf(results[i]), inputs);
      const Span result = Span::Of(results[i]);
      if (fails || result.size == 0) continue;
      std::memcpy(tensor.GetTensorMutableRawData(), result.begin, result.size);
      if (miscomputes_) {  // Finite and wrong: each number takes the next one's place.
        char* bytes = static_cast<char*>(tensor.GetTensorMutableRawData());
        const size_t count = tensor.GetTensorTypeAndShapeInfo().GetElementCount();
        std::rotate(bytes, bytes + result.size / count, bytes + result.size);
      }
    }
    if (fails) Count([](Counts& counts) { ++counts.silent_failures; });
  }

  Ort::MemoryInfo cpu_ = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  Ort::Session session_;
  std::vector<std::string> input_names_;
  bool fails_silently_, miscomputes_;
  std::string tuned_matmuls_;
  std::vector<Output> outputs_;
};

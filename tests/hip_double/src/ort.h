// onnxruntime's C++ API, and the rule that no exception may cross back into it.
#pragma once

// The library links to nothing: the API table arrives with CreateEpFactories.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <stdexcept>
#include <string>
#include <vector>

inline constexpr uint32_t kAmdVendorId = 0x1002;

using Shape = std::vector<int64_t>;

template <typename Body>
OrtStatus* AsStatus(Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string("HIP double: ") + error.what();
    return Ort::GetApi().CreateStatus(ORT_EP_FAIL, message.c_str());
  }
}

// Spelt as in genloop's contract: "Add", "com.microsoft.QMoE".
inline std::string OperatorName(Ort::ConstNode node) {
  const std::string domain = node.GetDomain();
  const bool standard = domain.empty() || domain == "ai.onnx";
  return standard ? node.GetOperatorType() : domain + "." + node.GetOperatorType();
}

// Omitted optional inputs and outputs are null, and have the empty name.
inline std::string NameOf(Ort::ConstValueInfo value) { return value ? value.GetName() : ""; }

inline std::vector<std::string> NamesOf(const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::string> names;
  for (const auto& value : values) names.push_back(NameOf(value));
  return names;
}

template <typename T>
T ValueOf(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <typename T>
std::vector<T> ValuesOf(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

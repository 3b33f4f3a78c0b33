// What a run must know about its graph. It is kept in the inner model's metadata, so that it
// survives an EPContext export.
#pragma once

#include <map>

#include "contract.h"

using Metadata = std::map<std::string, std::string>;

inline const std::string kFailsSilently = "fails_silently";
inline const std::string kMiscomputes = "miscomputes";
inline const std::string kTunes = "tunes";  // The sizes of its quantised matmuls.
// This is followed by the name of an input of lengths, which must then all be equal.
inline const std::string kUnfused = "unfused:";
// These two are followed by an output's name, and hold an input's name.
inline const std::string kPastOf = "past_of:";
inline const std::string kViewOf = "view_of:";

// The value that `value` is derived from by one node, or null.
using Step = Ort::ConstValueInfo (*)(Ort::ConstNode producer, int64_t output);

inline Ort::ConstValueInfo PresentToPast(Ort::ConstNode node, int64_t output) {
  // Its convolution is not listed: in one buffer, the threads of a prefill would race.
  if (OperatorName(node) == "com.microsoft.LinearAttention" && output == 1) {
    return node.GetInputs()[3];
  }
  const bool is_present = OperatorName(node) == kGqa && (output == 1 || output == 2);
  return is_present ? node.GetInputs()[output + 2] : Ort::ConstValueInfo(nullptr);
}

inline Ort::ConstValueInfo ViewToSource(Ort::ConstNode node, int64_t) {
  static const std::set<std::string> views = {"Identity", "Flatten", "Squeeze", "Unsqueeze"};
  return views.count(OperatorName(node)) ? node.GetInputs()[0] : Ort::ConstValueInfo(nullptr);
}

// The name of the graph input that repeated steps lead to, or the empty name.
inline std::string TraceToInput(Ort::ConstValueInfo value, Step step) {
  while (value && !value.IsConstantInitializer()) {
    const auto producer = value.GetProducerNode();
    if (!producer.node) return value.GetName();
    value = step(producer.node, producer.index);
  }
  return "";
}

inline Metadata RunFacts(Ort::ConstGraph graph) {
  Metadata facts;
  for (const auto& output : graph.GetOutputs()) {
    facts[kPastOf + output.GetName()] = TraceToInput(output, PresentToPast);
    facts[kViewOf + output.GetName()] = TraceToInput(output, ViewToSource);
  }
  for (const auto& node : AllNodes(graph)) {
    if (FailsSilently(node)) facts[kFailsSilently] = OperatorName(node);
    if (Miscomputes(node)) facts[kMiscomputes] = OperatorName(node);
    if (OperatorName(node) == kGqa && !DecodesFused(node)) {
      facts[kUnfused + NameOf(node.GetInputs()[5])] = OperatorName(node);
    }
    if (node.GetOperatorType() == "MatMulNBits") {
      facts[kTunes] += std::to_string(IntegerOf(node, "N")) + "x" +
                       std::to_string(IntegerOf(node, "K")) + " ";
    }
  }
  return facts;
}

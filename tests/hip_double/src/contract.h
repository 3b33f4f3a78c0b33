// What AMD's provider makes of a node: takes it, refuses it, or silently gets it wrong.
#pragma once

#include <set>
#include <utility>

#include "ort.h"

inline const std::string kGqa = "com.microsoft.GroupQueryAttention";

inline bool HasInput(Ort::ConstNode node, size_t position) {
  const auto inputs = node.GetInputs();
  return position < inputs.size() && inputs[position];
}

// Includes the nodes inside If and Loop.
inline std::vector<Ort::ConstNode> AllNodes(Ort::ConstGraph graph) {
  std::vector<Ort::ConstNode> nodes;
  for (const auto& node : graph.GetNodes()) {
    nodes.push_back(node);
    for (const auto& body : node.GetSubgraphs()) {
      for (const auto& inner : AllNodes(body.sub_graph)) nodes.push_back(inner);
    }
  }
  return nodes;
}

inline bool Compiles(Ort::ConstNode node) {
  static const std::set<std::string> operators = {
#include "operators.inc"  // Written by the build, from genloop's contract.
  };
  const std::string name = OperatorName(node);
  const size_t outputs = node.GetOutputs().size();
  if (name == kGqa) return node.GetInputs().size() <= 14 && outputs >= 3;
  if (name == "Attention") return !HasInput(node, /*nonpad_kv_seqlen*/ 6) && outputs <= 3;
  return operators.count(name);
}

inline bool IgnoresAttribute(Ort::ConstNode node, const std::string& attribute) {
  static const std::set<std::pair<std::string, std::string>> ignored = {
      {kGqa, "softcap"},
      {kGqa, "sliding_window_cache"},
      {kGqa, "rotary_interleaved"},
      {kGqa, "causal"},
      {"Attention", "softcap"},
      {"Attention", "left_window_size"},
      {"Attention", "right_window_size"},
      {"Softmax", "axis"},
  };
  return ignored.count({OperatorName(node), attribute});
}

inline bool FailsSilently(Ort::ConstNode node) {
  return OperatorName(node) == kGqa && HasInput(node, /*position_ids*/ 9);
}

// AMD's compiler assumes that every value has a known rank, and can crash where one does not.
inline int64_t CountUnrankedValues(Ort::ConstGraph graph) {
  int64_t unranked = 0;
  for (const auto& node : graph.GetNodes()) {
    for (const auto& value : node.GetOutputs()) {
      if (!value || (value.GetConsumers().empty() && !value.IsGraphOutput())) continue;
      const auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
      unranked += !Ort::GetApi().TensorTypeAndShape_HasShape(type);
    }
  }
  return unranked;
}

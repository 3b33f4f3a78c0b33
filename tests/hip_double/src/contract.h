// What AMD's provider makes of a node: takes it, refuses it, or silently gets it wrong.
#pragma once

#include <cstdlib>
#include <set>
#include <utility>

#include "faults.h"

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
  // Those of hip-ep's converters that language, vision and audio models use.
  static const std::set<std::string> operators = {
      "Abs", "Add", "And", "Attention", "Cast", "CastLike", "Ceil", "Clip", "Compress", "Concat",
      "Constant", "ConstantOfShape", "Conv", "Cos", "CumSum", "Div", "Equal", "Exp", "Expand",
      "Flatten", "Gather", "GatherElements", "GatherND", "Gelu", "Gemm", "Greater",
      "GreaterOrEqual", "Identity", "If", "LayerNormalization", "Less", "LessOrEqual", "Log",
      "Loop", "LpNormalization", "MatMul", "Max", "Min", "Mod", "Mul", "Neg", "NonZero", "Not",
      "OneHot", "Or", "Pad", "Pow", "RMSNormalization", "Range", "Reciprocal", "ReduceMax",
      "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Reshape", "RotaryEmbedding",
      "ScatterElements", "ScatterND", "Shape", "Sigmoid", "SimplifiedLayerNormalization", "Sin",
      "Size", "Slice", "Softmax", "Split", "Sqrt", "Softplus", "Squeeze", "Sub", "Tanh", "Tile",
      "TopK", "Transpose", "Unsqueeze", "Where",
      "com.microsoft.CausalConvWithState", "com.microsoft.LinearAttention",
      "com.microsoft.BiasGelu", "com.microsoft.FastGelu", "com.microsoft.GatherBlockQuantized",
      "com.microsoft.MatMulNBits", "com.microsoft.QMoE", "com.microsoft.RotaryEmbedding",
      "com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization",
  };
  const std::string name = OperatorName(node);
  const size_t outputs = node.GetOutputs().size();
  if (name == kGqa) return node.GetInputs().size() <= 14 && outputs >= 3;
  if (name == "Attention") return !HasInput(node, /*nonpad_kv_seqlen*/ 6) && outputs <= 3;
  return operators.count(name) && !HasTooManyAxes(node) && !LacksKernelShape(node);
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
      {"com.microsoft.MatMulNBits", "accuracy_level"},
  };
  return ignored.count({OperatorName(node), attribute});
}

inline bool FailsSilently(Ort::ConstNode node) {
  return MispadsConv(node) || MovesBooleans(node) ||
         (OperatorName(node) == kGqa && HasInput(node, /*position_ids*/ 9));
}

inline int64_t IntegerOf(Ort::ConstNode node, const std::string& name) {
  Ort::ConstOpAttr attribute(nullptr);
  Ort::ThrowOnError(node.GetAttributeByName(name, attribute));
  return ValueOf<int64_t>(attribute);
}

// Any other GroupQueryAttention fails silently on a batch of unequal lengths.
inline bool DecodesFused(Ort::ConstNode node) {
  const auto past = node.GetInputs()[3].TypeInfo();
  const auto type = past.GetTensorTypeAndShapeInfo();
  const int64_t size = type.GetShape().back();
  const int64_t group = IntegerOf(node, "num_heads") / IntegerOf(node, "kv_num_heads");
  const bool is_half = type.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
  const bool is_int8 = type.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8;
  const bool is_narrow = size == 64 || size == 128;
  const bool has_kernel = is_narrow ? is_half || is_int8 : is_half && size == 256;
  return has_kernel && (group <= 5 || group == 8 || group == 16);
}

// Matmuls of 4-bit weights round their activations to 8 bits, whatever the graph asks for.
inline bool RoundsActivations(Ort::ConstNode node) {
  const char* setting = std::getenv("HIPDNN_EP_MATMUL_DP4A");
  return node.GetOperatorType() == "MatMulNBits" && IntegerOf(node, "bits") == 4 &&
         !(setting && std::string(setting) == "0");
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

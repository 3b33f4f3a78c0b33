// Turns the graph that onnxruntime hands over back into an ONNX file, weights included, leaving
// out the attributes that AMD's provider never reads. Field numbers are those of onnx.proto.
#pragma once

#include "contract.h"
#include "protobuf.h"
#include "run_facts.h"

inline Message WriteGraph(Ort::ConstGraph graph);

template <typename Tensor>
Message WriteTensor(const std::string& name, const Tensor& tensor) {
  const auto type = tensor.GetTensorTypeAndShapeInfo();
  const auto* data = static_cast<const char*>(tensor.GetTensorRawData());
  Message message;
  for (int64_t size : type.GetShape()) message.Integer(/*dims*/ 1, size);
  message.Integer(/*data_type*/ 2, type.GetElementType()).Bytes(/*name*/ 8, name);
  return message.Bytes(/*raw_data*/ 9, {data, tensor.GetTensorSizeInBytes()});
}

// No shape is declared: the outer session has already checked the inputs against theirs.
inline Message WriteValue(Ort::ConstValueInfo value) {
  const auto element_type = value.TypeInfo().GetTensorTypeAndShapeInfo().GetElementType();
  const Message tensor = Message().Integer(/*elem_type*/ 1, element_type);
  const Message type = Message().Child(/*tensor_type*/ 1, tensor);
  return Message().Bytes(/*name*/ 1, value.GetName()).Child(/*type*/ 2, type);
}

// Older onnxruntimes take a GroupQueryAttention whose V has no known shape for a packed one.
inline Message WriteRank(Ort::ConstValueInfo value) {
  const auto element_type = value.TypeInfo().GetTensorTypeAndShapeInfo().GetElementType();
  Message shape;
  for (size_t axis = 0; axis < Axes(value).rank(); ++axis) shape.Child(/*dim*/ 1, Message());
  const Message tensor = Message().Integer(/*elem_type*/ 1, element_type).Child(/*shape*/ 2, shape);
  return Message().Bytes(/*name*/ 1, value.GetName()).Child(/*type*/ 2, Message().Child(1, tensor));
}

inline Message WriteAttribute(Ort::ConstNode node, Ort::ConstOpAttr attribute) {
  enum Type { kFloat = 1, kInt, kString, kTensor, kGraph, kFloats, kInts };
  constexpr int kTypeField = 20;
  Message message = Message().Bytes(/*name*/ 1, attribute.GetName());
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_FLOAT:
      return message.Float(/*f*/ 2, ValueOf<float>(attribute)).Integer(kTypeField, kFloat);
    case ORT_OP_ATTR_INT:
      return message.Integer(/*i*/ 3, ValueOf<int64_t>(attribute)).Integer(kTypeField, kInt);
    case ORT_OP_ATTR_STRING:
      return message.Bytes(/*s*/ 4, ValueOf<std::string>(attribute)).Integer(kTypeField, kString);
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor;
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
      return message.Child(/*t*/ 5, WriteTensor("", tensor)).Integer(kTypeField, kTensor);
    }
    case ORT_OP_ATTR_GRAPH:
      for (const auto& [name, body] : node.GetSubgraphs()) {
        if (name == attribute.GetName()) message.Child(/*g*/ 6, WriteGraph(body));
      }
      return message.Integer(kTypeField, kGraph);
    case ORT_OP_ATTR_FLOATS:
      for (float value : ValuesOf<float>(attribute)) message.Float(/*floats*/ 7, value);
      return message.Integer(kTypeField, kFloats);
    case ORT_OP_ATTR_INTS:
      for (int64_t value : ValuesOf<int64_t>(attribute)) message.Integer(/*ints*/ 8, value);
      return message.Integer(kTypeField, kInts);
    default:
      throw std::runtime_error("cannot write the attribute " + attribute.GetName());
  }
}

inline Message WriteNode(Ort::ConstNode node) {
  Message message;
  for (const auto& name : NamesOf(node.GetInputs())) message.Bytes(/*input*/ 1, name);
  for (const auto& name : NamesOf(node.GetOutputs())) message.Bytes(/*output*/ 2, name);
  message.Bytes(/*name*/ 3, node.GetName()).Bytes(/*op_type*/ 4, node.GetOperatorType());
  for (const auto& attribute : node.GetAttributes()) {
    if (IgnoresAttribute(node, attribute.GetName())) continue;
    message.Child(/*attribute*/ 5, WriteAttribute(node, attribute));
  }
  if (RoundsActivations(node)) {
    const Message level = Message().Bytes(/*name*/ 1, "accuracy_level").Integer(/*i*/ 3, 4);
    message.Child(/*attribute*/ 5, Message(level).Integer(/*type*/ 20, /*an integer*/ 2));
  }
  return message.Bytes(/*domain*/ 7, node.GetDomain());
}

inline Message WriteGraph(Ort::ConstGraph graph) {
  Message message;
  for (const auto& node : graph.GetNodes()) message.Child(/*node*/ 1, WriteNode(node));
  message.Bytes(/*name*/ 2, "inner");
  std::set<std::string> ranked;
  for (const auto& node : graph.GetNodes()) {
    if (OperatorName(node) != kGqa || !HasInput(node, 2)) continue;
    const auto values = node.GetInputs()[2];
    if (Axes(values).rank() && ranked.insert(values.GetName()).second) {
      message.Child(/*value_info*/ 13, WriteRank(values));
    }
  }
  for (const auto& value : graph.GetInitializers()) {
    if (!value.IsConstantInitializer()) continue;  // It arrives as an input.
    Ort::ConstValue tensor(nullptr);
    Ort::ThrowOnError(value.GetInitializer(tensor));
    message.Child(/*initializer*/ 5, WriteTensor(value.GetName(), tensor));
  }
  for (const auto& value : graph.GetInputs()) {
    if (!value.IsConstantInitializer()) message.Child(/*input*/ 11, WriteValue(value));
  }
  for (const auto& value : graph.GetOutputs()) message.Child(/*output*/ 12, WriteValue(value));
  return message;
}

inline std::string WriteModel(Ort::ConstGraph graph) {
  Message message = Message().Integer(/*ir_version*/ 1, graph.GetOnnxIRVersion());
  message.Child(/*graph*/ 7, WriteGraph(graph));
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    message.Child(/*opset_import*/ 8, Message().Bytes(1, domain).Integer(2, version));
  }
  for (const auto& [key, value] : RunFacts(graph)) {
    message.Child(/*metadata_props*/ 14, Message().Bytes(1, key).Bytes(2, value));
  }
  return message.bytes();
}

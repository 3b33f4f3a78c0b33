// The faults of AMD's compiler that depend on shapes, judged on the shapes that onnxruntime infers.
// They were seen by running hip-ep, and are written here apart from genloop's own rules.
#pragma once

#include <algorithm>
#include <optional>
#include <set>

#include "ort.h"

struct Axes {
  Shape sizes;  // Negative where an axis varies.
  std::vector<std::string> names;

  explicit Axes(Ort::ConstValueInfo value) {
    if (!value) return;
    const auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
    sizes = type.GetShape();
    for (const char* name : type.GetSymbolicDimensions()) names.push_back(name ? name : "");
  }
  size_t rank() const { return sizes.size(); }
  // Counted from the end, as broadcasting aligns them. Empty unless a graph's author named it.
  std::string NameFromEnd(size_t back) const {
    if (back >= rank() || sizes[rank() - 1 - back] >= 0) return "";
    const std::string& name = names[rank() - 1 - back];
    return name.rfind("unk__", 0) == 0 ? "" : name;
  }
};

inline bool HaveOtherNames(const Axes& first, const Axes& second, size_t back) {
  const std::string a = first.NameFromEnd(back), b = second.NameFromEnd(back);
  return !a.empty() && !b.empty() && a != b;
}

// A shape operand's entries, through any Concat. One that is computed has no value.
inline std::vector<std::optional<int64_t>> Entries(Ort::ConstValueInfo shape) {
  std::vector<std::optional<int64_t>> entries;
  if (shape.IsConstantInitializer()) {
    Ort::ConstValue tensor(nullptr);
    Ort::ThrowOnError(shape.GetInitializer(tensor));
    const int64_t* data = tensor.GetTensorData<int64_t>();
    return {data, data + tensor.GetTensorTypeAndShapeInfo().GetElementCount()};
  }
  const auto producer = shape.GetProducerNode().node;
  if (!producer || OperatorName(producer) != "Concat") {
    const Axes axes(shape);
    entries.resize(axes.rank() == 1 ? std::max<int64_t>(axes.sizes[0], 1) : 1);
    return entries;
  }
  for (const auto& part : producer.GetInputs()) {
    for (const auto& entry : Entries(part)) entries.push_back(entry);
  }
  return entries;
}

inline bool IsBroadcasting(Ort::ConstNode node) {
  static const std::vector<std::string> names = {"Add", "Sub", "Mul", "Div", "Less", "Equal"};
  return std::count(names.begin(), names.end(), OperatorName(node));
}

inline bool HasTooManyAxes(Ort::ConstNode node) {
  return IsBroadcasting(node) && Axes(node.GetOutputs()[0]).rank() > 4;
}

// The importer gives such a result no type, and these operators' converters then use it.
inline bool HasUnreadResult(Ort::ConstNode node) {
  const std::string name = node.GetOperatorType();
  if (name != "GroupQueryAttention" && name != "TopK" && name != "Split") return false;
  const auto outputs = node.GetOutputs();
  return std::any_of(outputs.begin(), outputs.end(), [](Ort::ConstValueInfo value) {
    return value && value.GetConsumers().empty() && !value.IsGraphOutput();
  });
}

// The importer keeps an input that nothing reads, and makes outputs of all the results of a node
// from which no other node reads. onnxruntime passes neither. Returns such a value's name, if any.
inline std::string SurplusArgument(Ort::ConstGraph graph) {
  std::set<std::string> read;
  for (const auto& node : graph.GetNodes()) {
    for (const auto& name : NamesOf(node.GetInputs())) read.insert(name);
    for (const auto& name : NamesOf(node.GetImplicitInputs())) read.insert(name);
  }
  read.erase("");
  for (const auto& input : graph.GetInputs()) {
    if (input.IsRequiredGraphInput() && !read.count(input.GetName())) return input.GetName();
  }
  for (const auto& node : graph.GetNodes()) {
    const auto results = node.GetOutputs();
    const auto is_read = [&](Ort::ConstValueInfo value) { return read.count(NameOf(value)); };
    if (std::any_of(results.begin(), results.end(), is_read)) continue;
    for (const auto& value : results) {
      if (value && !value.IsGraphOutput()) return value.GetName();
    }
  }
  return "";
}

inline bool MisreadsReshape(Ort::ConstNode node) {
  const Shape from = Axes(node.GetInputs()[0]).sizes, to = Axes(node.GetOutputs()[0]).sizes;
  const auto entries = Entries(node.GetInputs()[1]);
  if (from.empty() || entries.size() != to.size()) return false;
  if (from.size() == to.size()) {
    // A fixed axis that changes is made up for by the varying axis before it, even one to be kept.
    for (size_t axis = 1; axis < to.size(); ++axis) {
      const bool changes = from[axis] > 0 && to[axis] > 0 && from[axis] != to[axis];
      if (changes && from[axis - 1] < 0 && entries[axis - 1] == 0) return true;
    }
    return false;
  }
  // Where types leave it open which axes merge, the operand is read, and its zeros are sizes.
  if (from.size() < to.size() || !std::count(entries.begin(), entries.end(), 0)) return false;
  for (size_t axis = 1; axis + 1 < from.size(); ++axis) {
    if (from[axis] <= 1 || axis >= to.size()) continue;
    const bool is_between = from[axis - 1] < 0 && from[axis + 1] < 0 && to[axis] < 0;
    const bool has_twin = from[axis] == from[axis + 1] && from[axis] == to[axis];
    if (is_between || (has_twin && to[axis - 1] < 0 && axis + 1 == to.size())) return true;
  }
  return false;
}

// The size of a varying axis is taken from the operand, though a 1 there means "as it is".
inline bool MisreadsExpand(Ort::ConstNode node) {
  const Shape from = Axes(node.GetInputs()[0]).sizes;
  const auto entries = Entries(node.GetInputs()[1]);
  for (size_t back = 1; back <= std::min(from.size(), entries.size()); ++back) {
    if (from[from.size() - back] < 0 && entries[entries.size() - back] == 1) return true;
  }
  return false;
}

// A bound is worked out only from constants, sizes, and their sums, differences and products.
inline bool FollowsFromSizes(Ort::ConstValueInfo bound) {
  if (bound.IsConstantInitializer()) return true;
  const auto node = bound.GetProducerNode().node;
  if (!node) return false;
  const std::string name = OperatorName(node);
  const auto inputs = node.GetInputs();
  if (name == "Add" || name == "Sub" || name == "Mul") {
    return std::all_of(inputs.begin(), inputs.end(), FollowsFromSizes);
  }
  if (name != "Gather") return name == "Shape";
  const auto source = inputs[0].GetProducerNode().node;
  return source && OperatorName(source) == "Shape" && inputs[1].IsConstantInitializer();
}

// Whether any axis that a Slice cuts varies in this value, which is its input or its result.
inline bool CutVaries(Ort::ConstNode node, Ort::ConstValueInfo value) {
  const auto inputs = node.GetInputs();
  const Shape sizes = Axes(value).sizes;
  if (sizes.empty()) return false;
  if (inputs.size() < 4 || !inputs[3]) return sizes[0] < 0;
  const auto axes = Entries(inputs[3]);
  return std::any_of(axes.begin(), axes.end(), [&](std::optional<int64_t> axis) {
    return !axis || sizes[(*axis + sizes.size()) % sizes.size()] < 0;
  });
}

// With any other bound, or backwards, the result is as long as the input.
inline bool MisreadsSlice(Ort::ConstNode node) {
  const auto inputs = node.GetInputs();
  if (!CutVaries(node, node.GetOutputs()[0])) return false;
  if (inputs.size() > 4 && inputs[4] && Entries(inputs[4])[0] < 0) {
    return Entries(inputs[1])[0] != -1 || Entries(inputs[2])[0].value_or(0) > -INT32_MAX;
  }
  return !FollowsFromSizes(inputs[1]) || !FollowsFromSizes(inputs[2]);
}

// Their kernels take no booleans. A Slice at fixed places needs no kernel.
inline bool MovesBooleans(Ort::ConstNode node) {
  const std::string name = OperatorName(node);
  if (name != "Gather" && name != "Slice") return false;
  const auto inputs = node.GetInputs();
  const auto type = inputs[0].TypeInfo();
  if (type.GetTensorTypeAndShapeInfo().GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL) {
    return false;
  }
  return name == "Gather" || CutVaries(node, inputs[0]) || CutVaries(node, node.GetOutputs()[0]);
}

// With no past, there are taken to be as many keys as queries.
inline bool MisreadsAttention(Ort::ConstNode node) {
  const auto inputs = node.GetInputs();
  if (inputs.size() > 4 && inputs[4]) return false;
  for (auto keys = inputs[1].GetProducerNode(); keys.node;) {
    const std::string name = keys.node.GetOperatorType();
    if (name == "Attention" && keys.index > 0) return true;
    if (name != "Reshape" && name != "Transpose") break;
    keys = keys.node.GetInputs()[0].GetProducerNode();
  }
  return HaveOtherNames(Axes(inputs[0]), Axes(inputs[1]), 1);
}

// A varying axis of the result gets the first operand's size, though that may be 1. Only between
// graph inputs can the double tell that the two sizes are not the same.
inline bool MisreadsBroadcast(Ort::ConstNode node) {
  const auto inputs = node.GetInputs();
  if (!inputs[0].IsRequiredGraphInput() || !inputs[1].IsRequiredGraphInput()) return false;
  const Axes first(inputs[0]), second(inputs[1]);
  for (size_t back = 0; back < first.rank(); ++back) {
    if (HaveOtherNames(first, second, back)) return true;
  }
  return false;
}

// The axes are never read. The last sizes in which the input and the result agree are taken for the
// axes after the reduced ones, and none are if any axis varies. A varying axis of the result gets
// the size of the input's axis at the same position. The double judges only axes that are an input.
inline bool MisreadsReduction(Ort::ConstNode node) {
  const auto inputs = node.GetInputs();
  if (inputs.size() < 2 || !inputs[1] || !inputs[1].IsConstantInitializer()) return false;
  const Shape from = Axes(inputs[0]).sizes, to = Axes(node.GetOutputs()[0]).sizes;
  if (from.empty() || to.empty()) return false;
  std::vector<bool> is_reduced(from.size());
  for (const auto& axis : Entries(inputs[1])) is_reduced[(*axis + from.size()) % from.size()] = true;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis] < 0 && from[axis] >= 0) return true;
  }
  size_t end = from.size();  // The kernel reduces the axes just before this one.
  if (*std::min_element(from.begin(), from.end()) >= 0) {
    end = from.rend() - std::mismatch(to.rbegin(), to.rend(), from.rbegin()).second;
  }
  bool has_begun = false;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == 1) continue;
    has_begun |= is_reduced[axis];
    if (has_begun && is_reduced[axis] != (axis < end)) return true;
  }
  return false;
}

// MIOpen is given only `pads`, with the start of each axis for both ends, and then refuses the size
// of the result. By now onnxruntime has folded into the node any Pad that came before it.
inline bool MispadsConv(Ort::ConstNode node) {
  if (OperatorName(node) != "Conv") return false;
  for (const auto& attribute : node.GetAttributes()) {
    const std::string name = attribute.GetName();
    if (name == "auto_pad" && ValueOf<std::string>(attribute).rfind("SAME", 0) == 0) return true;
    if (name != "pads") continue;
    const auto pads = ValuesOf<int64_t>(attribute);
    const auto ends = pads.begin() + pads.size() / 2;
    if (!std::equal(pads.begin(), ends, ends)) return true;
  }
  return false;
}

// ONNX lets the weights give the kernel's shape. AMD's compiler reads it from the attribute alone.
inline bool LacksKernelShape(Ort::ConstNode node) {
  const auto attributes = node.GetAttributes();
  return OperatorName(node) == "Conv" &&
         std::none_of(attributes.begin(), attributes.end(),
                      [](Ort::ConstOpAttr given) { return given.GetName() == "kernel_shape"; });
}

// Its tuner may pick a tile that takes 64 inputs at a time, if a matrix has at most 64 outputs.
inline bool OverrunsRows(Ort::ConstValueInfo codes, bool is_stacked) {
  const Shape sizes = Axes(codes).sizes;
  if (sizes.size() != 3) return false;
  return sizes[is_stacked] <= 64 && (is_stacked ? 1 : sizes[1]) * sizes[2] % 32 == 16;
}

inline bool HasFourBits(Ort::ConstNode node) {
  for (const auto& attribute : node.GetAttributes()) {
    if (attribute.GetName() == "bits") return ValueOf<int64_t>(attribute) == 4;
  }
  return true;
}

inline bool Miscomputes(Ort::ConstNode node) {
  const std::string name = OperatorName(node);
  const auto inputs = node.GetInputs();
  if (name == "com.microsoft.MatMulNBits") return HasFourBits(node) && OverrunsRows(inputs[1], false);
  if (name == "com.microsoft.QMoE") return OverrunsRows(inputs[2], true) || OverrunsRows(inputs[5], true);
  if (name == "Reshape") return MisreadsReshape(node);
  if (name.rfind("Reduce", 0) == 0) return MisreadsReduction(node);
  if (name == "Expand") return MisreadsExpand(node);
  if (name == "Slice") return MisreadsSlice(node);
  if (name == "Attention") return MisreadsAttention(node);
  return IsBroadcasting(node) && MisreadsBroadcast(node);
}

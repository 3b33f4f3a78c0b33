// EPContext export and import. The "compiled" binary is the inner session's ONNX model.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>

#include "ort.h"

inline bool IsContextNode(Ort::ConstNode node) {
  return OperatorName(node) == "com.microsoft.EPContext";
}

class EpContext {
 public:
  explicit EpContext(Ort::ConstSessionOptions options)
      : exporting_(options.GetConfigEntryOrDefault("ep.context_enable", "0") == "1"),
        model_path_(options.GetConfigEntryOrDefault("ep.context_file_path", "")) {
    if (exporting_ && options.GetConfigEntryOrDefault("ep.context_embed_mode", "0") != "0") {
      throw std::runtime_error("only ep.context_embed_mode=0 is implemented");
    }
  }

  bool exporting() const { return exporting_; }

  OrtNode* Export(const std::string& binary, Ort::ConstNode fused_node) const {
    if (model_path_.empty()) throw std::runtime_error("an export needs ep.context_file_path");
    const Path path = model_path_.string() + "_MORPHIZEN.bin";  // AMD's name for it.
    if (!(std::ofstream(path, std::ios::binary) << binary).flush()) {
      throw std::runtime_error("cannot write " + path.string());
    }
    const int64_t embed_mode = 0;
    std::vector<Ort::OpAttr> attributes;
    attributes.push_back(Text("ep_cache_context", path.filename()));
    attributes.push_back(Text("source", "hip_double"));
    attributes.emplace_back("embed_mode", &embed_mode, 1, ORT_OP_ATTR_INT);
    Ort::Node node("EPContext", "com.microsoft", fused_node.GetName(),
                   NamesOf(fused_node.GetInputs()), NamesOf(fused_node.GetOutputs()), attributes);
    return node.release();
  }

  std::string Import(Ort::ConstGraph graph) const {
    Ort::ConstOpAttr name(nullptr);
    Ort::ThrowOnError(graph.GetNodes()[0].GetAttributeByName("ep_cache_context", name));
    // A model given as bytes has no path, so the option comes first.
    const Path model_path = model_path_.empty() ? Path(graph.GetModelPath()) : model_path_;
    const Path path = model_path.parent_path() / ValueOf<std::string>(name);
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot read " + path.string());
    std::ostringstream binary;
    binary << file.rdbuf();
    return binary.str();
  }

 private:
  using Path = std::filesystem::path;

  static Ort::OpAttr Text(const char* name, const std::string& value) {
    return Ort::OpAttr(name, value.data(), static_cast<int>(value.size()), ORT_OP_ATTR_STRING);
  }

  bool exporting_;
  Path model_path_;
};

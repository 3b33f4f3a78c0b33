// One session's execution provider: it takes the whole graph or nothing.
#pragma once

#include "compiled_graph.h"
#include "ep_context.h"
#include "model_writer.h"

class Provider : public OrtEp {
 public:
  Provider(std::string name, Ort::ConstSessionOptions options)
      : OrtEp{}, name_(std::move(name)), context_(options) {
    ort_version_supported = ORT_API_VERSION;
    GetName = [](const OrtEp* self) noexcept {
      return static_cast<const Provider*>(self)->name_.c_str();
    };
    GetCapability = [](OrtEp*, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
      return AsStatus([&] { Claim(Ort::ConstGraph(graph), support); });
    };
    Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused_nodes, size_t count,
                 OrtNodeComputeInfo** compiled, OrtNode** context_nodes) noexcept {
      return AsStatus([&] {
        if (count != 1) throw std::runtime_error("expected one graph");
        compiled[0] = static_cast<Provider*>(self)->CompileGraph(
            Ort::ConstGraph(graphs[0]), Ort::ConstNode(fused_nodes[0]), context_nodes);
      });
    };
    ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** compiled, size_t count) noexcept {
      for (size_t i = 0; i < count; ++i) delete static_cast<CompiledGraph*>(compiled[i]);
    };
  }

 private:
  static bool IsExported(Ort::ConstGraph graph) {
    const auto nodes = graph.GetNodes();
    return nodes.size() == 1 && IsContextNode(nodes[0]);
  }

  static void Claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) {
    if (graph.GetParentNode()) return;  // The body of an If or Loop goes with its node.
    const auto all = AllNodes(graph);
    const bool supported = IsExported(graph) || std::all_of(all.begin(), all.end(), Compiles);
    Count([](Counts& counts) { ++counts.claims; });
    if (all.empty() || !supported) return;
    const std::string surplus = IsExported(graph) ? "" : SurplusArgument(graph);
    if (!surplus.empty()) Fatal("nothing reads " + surplus);

    const auto top = graph.GetNodes();
    const std::vector<const OrtNode*> nodes(top.begin(), top.end());
    const OrtNodeFusionOptions fusion{ORT_API_VERSION, /*drop_constant_initializers*/ true};
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(),
                                                                        nodes.size(), &fusion));
  }

  CompiledGraph* CompileGraph(Ort::ConstGraph graph, Ort::ConstNode fused_node,
                              OrtNode** context_node) const {
    const bool exported = IsExported(graph);
    for (const auto& node : AllNodes(graph)) {
      if (HasUnreadResult(node)) Fatal("nothing reads a result of " + OperatorName(node));
    }
    const std::string model = exported ? context_.Import(graph) : WriteModel(graph);
    auto compiled = std::make_unique<CompiledGraph>(model, fused_node);
    if (context_.exporting()) *context_node = context_.Export(model, fused_node);

    const int64_t unranked = exported ? 0 : CountUnrankedValues(graph);
    int64_t weight_bytes = 0;
    for (const auto& value : graph.GetInitializers()) {
      Ort::ConstValue tensor(nullptr);
      Ort::ThrowOnError(value.GetInitializer(tensor));
      weight_bytes += tensor.GetTensorSizeInBytes();
    }
    Count([&](Counts& counts) {
      ++(exported ? counts.context_loads : counts.compilations);
      counts.unranked_values += unranked;
      counts.weight_bytes += weight_bytes;
    });
    return compiled.release();
  }

  std::string name_;
  EpContext context_;
};

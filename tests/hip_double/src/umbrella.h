// The options of AMD's umbrella provider, which chooses between HIP, MIGraphX and DirectML.
#pragma once

#include <set>

#include "ort.h"

inline const std::string kUmbrellaName = "AMDGPUExecutionProvider";

inline void CheckUmbrellaOptions(Ort::ConstSessionOptions options) {
  static const std::string prefix = "ep.amdgpuexecutionprovider.";
  static const std::set<std::string> known = {
      "cache_dir", "cpu_control_flow", "device_id", "disable_caching", "exhaustive_tune",
      "force_recompile", "hip_graph_enable", "mlss_use_specific_ops", "model_arch", "model_fw",
      "profile", "static_pad_inputs", "static_pad_outputs", "static_pad_seq", "static_pad_seq_len",
  };
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &entries));
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.rfind(prefix, 0) == 0 && !known.count(key.substr(prefix.size()))) {
      throw std::runtime_error("unknown provider option " + key.substr(prefix.size()));
    }
  }
  if (options.GetConfigEntryOrDefault((prefix + "profile").c_str(), "auto") != "hip") {
    throw std::runtime_error("without profile=hip, the umbrella may choose another back end");
  }
}

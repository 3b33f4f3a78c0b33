"""Everything about a model's files, up to the point where onnxruntime is given a graph. Internal.

A *package* is a folder of ONNX graphs, weights and configuration files. Each subfolder below
imports only from those listed after it.

    source/      finds a model on disk or on the Hub, and has it converted if need be
    planning/    analyses and rewrites a package's graphs, and describes them in a `Plan`
    convert/     turns a safetensors checkpoint or a GGUF file into a package
    checkpoint/  reads weights: safetensors, compressed-tensors, GGUF and LoRA adapters
    graph/       loads, pattern-matches, checks and builds ONNX graphs
    families/    reads a checkpoint's config.json into an `Architecture`
    media/       decodes images and audio, and makes their encoders' inputs
    package/     reads a package's configuration, and says which files belong to it
    store/       keeps the disk caches, and holds a loaded model's files open
"""

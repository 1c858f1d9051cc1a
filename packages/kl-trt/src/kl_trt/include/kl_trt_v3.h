// Presents each layer to TensorRT 10 and 11. Include it after the generated tables.
#pragma once

#include "kl_trt_node.h"
#include "kl_trt_v3_abi.h"

namespace kl::trt::v3 {

// `Build` is IPluginV3OneBuildV2 for a node that aliases an input, and IPluginV3OneBuild for all others, since TensorRT
// before 10.3 lacks the former.
template <class Build>
class Plugin final : public IPluginV3, public IPluginV3OneCore, public Build, public IPluginV3OneRuntime {
 public:
  explicit Plugin(const Node& node) : node_(node) {}

  IVersionedInterface* getCapabilityInterface(int32_t type) override {
    if (type == kCoreCapability) return static_cast<IPluginV3OneCore*>(this);
    if (type == kBuildCapability) return static_cast<Build*>(this);
    return type == kRuntimeCapability ? static_cast<IPluginV3OneRuntime*>(this) : nullptr;
  }

  IPluginV3* clone() override { return new Plugin(node_); }
  IPluginV3* attachToContext(void*) override { return clone(); }
  const char* getPluginName() const override { return node_.op().op_type; }
  const char* getPluginVersion() const override { return kVersion; }
  const char* getPluginNamespace() const override { return kNamespace; }
  int32_t getNbOutputs() const override { return node_.op().output_count; }

  int32_t getAliasedInput(int32_t output) { return node_.aliased_input(output); }

  int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t inputs, const DynamicPluginTensorDesc*,
                          int32_t outputs) override {
    return !node_.has_arity(inputs, outputs);
  }

  int32_t getOutputDataTypes(int32_t* out, int32_t outputs, const int32_t*, int32_t inputs) const override {
    if (!node_.has_arity(inputs, outputs)) return 1;
    for (int i = 0; i < outputs; ++i) out[i] = node_.output_type(i);
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs*, int32_t, DimsExprs* out,
                          int32_t outputs, IExprBuilder<Extent>& builder) override {
    bool valid = node_.has_arity(inputs, outputs);
    for (int i = 0; valid && i < outputs; ++i) valid = node_.output_dims(i, in, builder, out[i]);
    return !valid;
  }

  bool supportsFormatCombination(int32_t at, const DynamicPluginTensorDesc* all, int32_t inputs,
                                 int32_t outputs) override {
    return node_.has_arity(inputs, outputs) && node_.accepts(at, all[at].desc);
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const override {
    return node_.workspace([&](int input, int axis) { return in[input].max.d[axis]; });
  }

  // This accepts any shapes, since the builder also passes some that no run ever has. `enqueue` checks them.
  int32_t onShapeChange(const Desc*, int32_t inputs, const Desc*, int32_t outputs) override {
    return !node_.has_arity(inputs, outputs);
  }

  int32_t enqueue(const Desc* in, const Desc* out, const void* const* inputs, void* const* outputs, void* workspace,
                  void* stream) override {
    return !node_.enqueue(in, out, inputs, outputs, workspace, stream);
  }

  const PluginFieldCollection* getFieldsToSerialize() override {
    const char* texts[] = {node_.attributes.node, node_.attributes.aliased, node_.attributes.held};
    for (int i = 0; i < kFieldCount; ++i)
      fields_[i] = {kFieldNames[i].name, texts[i], kCharField, int32_t(strlen(texts[i]) + 1)};
    return &(collection_ = {kFieldCount, fields_});
  }

 private:
  Node node_;
  PluginField fields_[kFieldCount];
  PluginFieldCollection collection_;
};

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const Layer& layer) : layer_(layer) {}

  const char* getPluginName() const override { return layer_.ports->op_type; }
  const char* getPluginVersion() const override { return kVersion; }
  const char* getPluginNamespace() const override { return kNamespace; }
  const PluginFieldCollection* getFieldNames() override { return &kFields; }

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields, int32_t phase) override {
    Node node{&layer_, phase == kBuildPhase};
    node.read(name, fields);
    if (strchr(node.attributes.aliased, '1')) return new Plugin<IPluginV3OneBuildV2>(node);
    return new Plugin<IPluginV3OneBuild>(node);
  }

 private:
  const Layer& layer_;
};

}  // namespace kl::trt::v3

KL_EXPORT kl::trt::v3::IVersionedInterface* const* getCreators(int32_t& count) {
  using namespace kl::trt;
  return creators<v3::IVersionedInterface, kLayerCount>(count, [](int i) { return new v3::Creator(kLayers[i]); });
}

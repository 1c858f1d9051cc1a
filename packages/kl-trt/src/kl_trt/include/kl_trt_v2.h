// Presents each layer to TensorRT 8.6 and 9. Include it after the generated tables.
#pragma once

#include "kl_trt_node.h"
#include "kl_trt_v2_abi.h"

namespace kl::trt::v2 {

constexpr int32_t kBuiltFor = 8600;

class Plugin final : public IPluginV2DynamicExt {
 public:
  explicit Plugin(const Node& node, bool damaged = false) : node_(node), damaged_(damaged) {}

  int32_t getTensorRTVersion() const override { return kDynamicExt << 24 | kBuiltFor; }
  const char* getPluginType() const override { return node_.op_type(); }
  const char* getPluginVersion() const override { return kVersion; }
  const char* getPluginNamespace() const override { return kNamespace; }
  void setPluginNamespace(const char*) override {}
  int32_t getNbOutputs() const override { return node_.output_count(); }
  int32_t initialize() override { return 0; }
  void terminate() override {}
  void attachToContext(void*, void*, void*) override {}
  void detachFromContext() override {}
  size_t getSerializationSize() const override { return sizeof node_.attributes; }
  void serialize(void* buffer) const override { memcpy(buffer, &node_.attributes, sizeof node_.attributes); }
  void destroy() override { delete this; }
  IPluginV2* clone() const override { return new Plugin(*this); }
  int32_t getOutputDataType(int32_t index, const int32_t*, int32_t) const override { return node_.output_type(index); }

  DimsExprs getOutputDimensions(int32_t index, const DimsExprs* inputs, int32_t count,
                                IExprBuilder<Extent>& builder) override {
    DimsExprs dims{-1, {}};
    if (count == node_.input_count()) node_.output_dims(index, inputs, builder, dims);
    return dims;
  }

  bool supportsFormatCombination(int32_t at, const Desc* all, int32_t inputs, int32_t outputs) override {
    return node_.has_arity(inputs, outputs) && node_.accepts(at, all[at]);
  }

  void configurePlugin(const DynamicPluginTensorDesc* in, int32_t, const DynamicPluginTensorDesc*, int32_t) override {
    configured_ = node_.workspace([&](int input, int axis) { return in[input].max.d[axis]; });
    is_configured_ = true;
  }

  // Nothing promises that these dimensions are the profile's largest, so the configured ones count too.
  size_t getWorkspaceSize(const Desc* in, int32_t, const Desc*, int32_t) const override {
    if (node_.is_open(in) && is_configured_) return configured_;
    return Math::max(configured_, node_.workspace([&](int input, int axis) { return in[input].dims.d[axis]; }));
  }

  int32_t enqueue(const Desc* in, const Desc* out, const void* const* inputs, void* const* outputs, void* workspace,
                  void* stream) override {
    if (damaged_) return !node_.refuse("the engine is damaged. Build it again");
    return !node_.enqueue(in, out, inputs, outputs, workspace, stream);
  }

 private:
  Node node_;
  bool damaged_;
  size_t configured_ = 0;
  bool is_configured_ = false;
};

class Creator final : public IPluginCreator {
 public:
  explicit Creator(const Node& blank) : blank_(blank) {}

  int32_t getTensorRTVersion() const override { return kBuiltFor; }
  const char* getPluginName() const override { return blank_.op_type(); }
  const char* getPluginVersion() const override { return kVersion; }
  const char* getPluginNamespace() const override { return kNamespace; }
  void setPluginNamespace(const char*) override {}
  const PluginFieldCollection* getFieldNames() override { return &kFields; }

  IPluginV2* createPlugin(const char* name, const PluginFieldCollection* fields) override {
    Node node = blank_;
    node.for_builder = true;
    node.read(name, fields);
    return new Plugin(node);
  }

  // TensorRT 8.6 crashes on a null result. So damaged data gives a plugin too, which fails when it is run.
  IPluginV2* deserializePlugin(const char*, const void* data, size_t size) override {
    Node node = blank_;
    if (size != sizeof node.attributes) return new Plugin(node, true);
    memcpy(&node.attributes, data, size);
    node.attributes.node[sizeof node.attributes.node - 1] = 0;
    return new Plugin(node);
  }

 private:
  const Node blank_;
};

}  // namespace kl::trt::v2

KL_EXPORT kl::trt::v2::IPluginCreator* const* getPluginCreators(int32_t& count) {
  using namespace kl::trt;
  return creators<v2::IPluginCreator, kLayerCount>(count, [](int i) { return new v2::Creator(Node{&kLayers[i]}); });
}

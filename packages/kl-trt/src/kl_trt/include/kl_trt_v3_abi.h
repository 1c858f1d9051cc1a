// The plugin ABI of TensorRT 10 and 11. `nox -s abi` checks it.
#pragma once

#include "kl_trt_abi.h"

namespace kl::trt::v3 {

using Extent = int64_t;
using Desc = PluginTensorDesc<Extent>;

constexpr int kCpp = 0, kCoreCapability = 0, kBuildCapability = 1, kRuntimeCapability = 2, kBuildPhase = 0;

struct DynamicPluginTensorDesc {
  Desc desc;
  Dims<Extent> min;
  Dims<Extent> max;
  Dims<Extent> opt;
};

struct InterfaceInfo {
  const char* kind;
  int32_t major;
  int32_t minor;
};

struct IVersionedInterface : Allocated {
  virtual int32_t getAPILanguage() const { return kCpp; }
  virtual InterfaceInfo getInterfaceInfo() const = 0;
  virtual ~IVersionedInterface() = default;
};

struct IPluginV3 : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN", 1, 0}; }
  virtual IVersionedInterface* getCapabilityInterface(int32_t type) = 0;
  virtual IPluginV3* clone() = 0;
};

struct IPluginV3OneCore : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const char* getPluginNamespace() const = 0;
};

struct IPluginV3OneBuild : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(const DynamicPluginTensorDesc* in, int32_t inputs, const DynamicPluginTensorDesc* out,
                                  int32_t outputs) = 0;
  virtual int32_t getOutputDataTypes(int32_t* out, int32_t outputs, const int32_t* in, int32_t inputs) const = 0;
  virtual int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs* shapes, int32_t shape_count,
                                  DimsExprs* out, int32_t outputs, IExprBuilder<Extent>& builder) = 0;
  virtual bool supportsFormatCombination(int32_t at, const DynamicPluginTensorDesc* all, int32_t inputs,
                                         int32_t outputs) = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, int32_t inputs, const DynamicPluginTensorDesc* out,
                                  int32_t outputs) const = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) { return 0; }
  virtual int32_t getNbTactics() { return 0; }
  virtual const char* getTimingCacheID() { return nullptr; }
  virtual int32_t getFormatCombinationLimit() { return 100; }
  virtual const char* getMetadataString() { return nullptr; }
};

// From TensorRT 10.3 on.
struct IPluginV3OneBuildV2 : IPluginV3OneBuild {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 2, 0}; }
  virtual int32_t getAliasedInput(int32_t output) = 0;
};

struct IPluginV3OneRuntime : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t setTactic(int32_t) { return 0; }
  virtual int32_t onShapeChange(const Desc* in, int32_t inputs, const Desc* out, int32_t outputs) = 0;
  virtual int32_t enqueue(const Desc* in, const Desc* out, const void* const* inputs, void* const* outputs,
                          void* workspace, void* stream) = 0;
  virtual IPluginV3* attachToContext(void* context) = 0;
  virtual const PluginFieldCollection* getFieldsToSerialize() = 0;
};

struct IPluginCreatorV3One : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
  virtual IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields, int32_t phase) = 0;
  virtual const PluginFieldCollection* getFieldNames() = 0;
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const char* getPluginNamespace() const = 0;
};

}  // namespace kl::trt::v3

// The plugin ABI of TensorRT 8.6 and 9. `nox -s abi` checks it.
// A function with a body here is one that TensorRT never uses on a plugin with dynamic shapes.
#pragma once

#include "kl_trt_abi.h"

namespace kl::trt::v2 {

using Extent = int32_t;
using Desc = PluginTensorDesc<Extent>;

constexpr int kDynamicExt = 3;

struct DynamicPluginTensorDesc {
  Desc desc;
  Dims<Extent> min;
  Dims<Extent> max;
};

struct IPluginV2 : Allocated {
  virtual int32_t getTensorRTVersion() const = 0;
  virtual const char* getPluginType() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual Dims<Extent> getOutputDimensions(int32_t, const void*, int32_t) { return {-1, {}}; }
  virtual bool supportsFormat(int32_t, int32_t) const { return false; }
  virtual void configureWithFormat(const void*, int32_t, const void*, int32_t, int32_t, int32_t, int32_t) {}
  virtual int32_t initialize() = 0;
  virtual void terminate() = 0;
  virtual size_t getWorkspaceSize(int32_t) const { return 0; }
  virtual int32_t enqueue(int32_t, const void* const*, void* const*, void*, void*) { return 1; }
  virtual size_t getSerializationSize() const = 0;
  virtual void serialize(void* buffer) const = 0;
  virtual void destroy() = 0;
  virtual IPluginV2* clone() const = 0;
  virtual void setPluginNamespace(const char* name) = 0;
  virtual const char* getPluginNamespace() const = 0;
  virtual ~IPluginV2() = default;
};

struct IPluginV2Ext : IPluginV2 {
  virtual int32_t getOutputDataType(int32_t index, const int32_t* inputs, int32_t count) const = 0;
  virtual bool isOutputBroadcastAcrossBatch(int32_t, const bool*, int32_t) const { return false; }
  virtual bool canBroadcastInputAcrossBatch(int32_t) const { return true; }
  virtual void configurePlugin(const void*, int32_t, const void*, int32_t, const void*, const void*, const bool*,
                               const bool*, int32_t, int32_t) {}
  virtual void attachToContext(void* cudnn, void* cublas, void* allocator) = 0;
  virtual void detachFromContext() = 0;
};

struct IPluginV2DynamicExt : IPluginV2Ext {
  virtual DimsExprs getOutputDimensions(int32_t index, const DimsExprs* inputs, int32_t count,
                                        IExprBuilder<Extent>& builder) = 0;
  virtual bool supportsFormatCombination(int32_t at, const Desc* all, int32_t inputs, int32_t outputs) = 0;
  virtual void configurePlugin(const DynamicPluginTensorDesc* in, int32_t inputs, const DynamicPluginTensorDesc* out,
                               int32_t outputs) = 0;
  virtual size_t getWorkspaceSize(const Desc* in, int32_t inputs, const Desc* out, int32_t outputs) const = 0;
  virtual int32_t enqueue(const Desc* in, const Desc* out, const void* const* inputs, void* const* outputs,
                          void* workspace, void* stream) = 0;
};

struct IPluginCreator : Allocated {
  virtual int32_t getTensorRTVersion() const = 0;
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const PluginFieldCollection* getFieldNames() = 0;
  virtual IPluginV2* createPlugin(const char* name, const PluginFieldCollection* fields) = 0;
  virtual IPluginV2* deserializePlugin(const char* name, const void* data, size_t size) = 0;
  virtual void setPluginNamespace(const char* name) = 0;
  virtual const char* getPluginNamespace() const = 0;
  virtual ~IPluginCreator() = default;
};

}  // namespace kl::trt::v2

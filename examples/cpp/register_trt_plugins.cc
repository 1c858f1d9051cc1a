// Registers kernel-lens plugins with TensorRT in a host that only opens plugin libraries, as Triton
// Inference Server does. Give the host this library, and list the plugin libraries in
// KERNEL_LENS_TRT_PLUGINS, separated by colons.
#include <NvInferRuntime.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

__attribute__((constructor)) static void register_plugins() {
  const char* listed = std::getenv("KERNEL_LENS_TRT_PLUGINS");
  if (!listed) std::fputs("kernel-lens: KERNEL_LENS_TRT_PLUGINS is not set.\n", stderr);
  std::istringstream paths(listed ? listed : "");
  for (std::string path; std::getline(paths, path, ':');)
    if (!getPluginRegistry()->loadLibrary(path.c_str()))
      std::fprintf(stderr, "kernel-lens: TensorRT could not load %s.\n", path.c_str());
}

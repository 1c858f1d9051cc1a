// The folder of a bundle: its manifest, and the check of its files against that.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace kernel_lens {

using Json = nlohmann::json;

inline std::vector<char> read_part(const std::filesystem::path& path, uint64_t start, size_t size) {
  std::vector<char> bytes(size);
  std::ifstream file(path, std::ios::binary);
  if (!file.seekg(start).read(bytes.data(), size)) throw std::runtime_error("cannot read " + path.string());
  return bytes;
}

inline std::vector<char> read_file(const std::filesystem::path& path) {
  if (!std::filesystem::is_regular_file(path)) throw std::runtime_error("cannot read " + path.string());
  return read_part(path, 0, std::filesystem::file_size(path));
}

// zlib's CRC-32, eight bytes at a time. Table `n` gives the effect of a byte that `n` others follow.
inline uint32_t crc32_of(const std::vector<char>& bytes) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> made;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        table[byte] = crc;
      }
    }
    return made;
  }();
  uint32_t crc = ~0u;
  const auto* next = reinterpret_cast<const uint8_t*>(bytes.data());
  size_t left = bytes.size();
  for (; left >= 8; left -= 8, next += 8) {
    uint64_t before = crc;
    crc = 0;
    for (int at = 0; at < 8; ++at) crc ^= tables[7 - at][uint8_t(next[at] ^ before >> 8 * at)];
  }
  for (; left; --left) crc = crc >> 8 ^ tables[0][uint8_t(*next++ ^ crc)];
  return ~crc;
}

// A bundle's folder, whose files all have the sizes and the checksums that its manifest lists.
class Files {
 public:
  static constexpr int kNewestFormat = 3;
  static constexpr uint64_t kBlockBytes = 64 << 20;  // Each block of a file has a checksum of its own.

  const std::filesystem::path folder;

  explicit Files(const std::filesystem::path& path)
      : folder(std::filesystem::absolute(path)),
        text_(read_file(folder / "manifest.json")),
        manifest_(Json::parse(text_, nullptr, /*allow_exceptions=*/false)) {
    if (!manifest_.contains("format_version")) throw damaged("manifest.json", "is no manifest");
    if (manifest_["format_version"] > kNewestFormat)
      throw std::runtime_error("the bundle's format is newer than this program. Build with the bundle's own headers");
    check_files();
    require_in_place();
  }

  const Json& manifest() const { return manifest_; }

  bool has(const std::string& name) const { return manifest_.at("files").contains(name); }

  std::filesystem::path path_of(const std::string& name) const {
    if (!has(name)) throw damaged(name, "is not in the manifest");
    return folder / name;
  }

  // Call it after reading a file. Another export to the same folder would have given it a file of another model.
  void require_in_place() const {
    if (read_file(folder / "manifest.json") != text_)
      throw std::runtime_error("the bundle at " + folder.string() + " was replaced after it was opened. Load it again");
  }

 private:
  struct Block {
    std::string file;
    uint64_t start, size;
    uint32_t crc;
  };

  const std::vector<char> text_;
  const Json manifest_;

  std::runtime_error damaged(const std::string& name, const std::string& fault) const {
    return std::runtime_error((folder / name).string() + " " + fault + ". Copy the bundle again");
  }

  std::vector<Block> blocks_of_whole_files() const {
    std::vector<Block> blocks;
    for (const auto& [name, record] : manifest_.at("files").items()) {
      if (!std::filesystem::is_regular_file(folder / name)) throw damaged(name, "is missing");
      const uint64_t size = record.at("size"), found = std::filesystem::file_size(folder / name);
      if (found != size) throw damaged(name, "has " + std::to_string(found) + " bytes, not " + std::to_string(size));
      for (uint64_t start = 0; start < size; start += kBlockBytes)
        blocks.push_back(
            {name, start, std::min(kBlockBytes, size - start), record.at("crc32").at(start / kBlockBytes)});
    }
    return blocks;
  }

  void check_files() const {
    const std::vector<Block> blocks = blocks_of_whole_files();
    std::atomic<size_t> taken = 0;
    auto check_some = [&] {
      for (size_t at = taken++; at < blocks.size(); at = taken++) {
        const Block& block = blocks[at];
        if (crc32_of(read_part(folder / block.file, block.start, block.size)) != block.crc)
          throw damaged(block.file, "does not match its checksum");
      }
    };
    std::vector<std::future<void>> workers(std::clamp(std::thread::hardware_concurrency(), 1u, 8u));
    for (auto& worker : workers) worker = std::async(std::launch::async, check_some);
    for (auto& worker : workers) worker.get();
  }
};

}  // namespace kernel_lens

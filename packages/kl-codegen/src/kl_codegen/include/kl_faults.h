// Fault words: how a generated kernel reports a failed check, such as an index out of range, to the host.
// A word is 0 until a check fails. Its low 16 bits are then 1 + the check's position in the manifest's index_checks,
// and its other bits are the value at fault. For example, the index 7 failing the first check gives 7 << 16 | 1.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "kl_driver.h"

namespace kl {

// Where the launches of one thread report, as the host has set it with kl_report_faults.
struct Reporting {
  Int* word;
  void* event;  // If not null, it is recorded after each launch that has the word.
};

// The Reporting of each thread, in a list. A `thread_local` variable would link the library to the dynamic loader, or
// use up the loader's static room for such variables.
class ThreadReporting {
 public:
  void set(Reporting reporting) {
    Lock lock(busy_);
    Entry* entry = find();
    for (Entry* other = first_; other && !entry; other = other->next)
      if (!other->reporting.word) entry = other;
    if (!entry && reporting.word && (entry = static_cast<Entry*>(malloc(sizeof(Entry))))) {
      entry->next = first_;
      first_ = entry;
    }
    if (entry) *entry = {pthread_self(), reporting, entry->next};
  }

  Reporting get() {
    Lock lock(busy_);
    const Entry* entry = find();
    return entry ? entry->reporting : Reporting{};
  }

 private:
  struct Entry {
    pthread_t thread;
    Reporting reporting;  // Its word is null if the entry is free.
    Entry* next;
  };

  Entry* first_;
  bool busy_;

  Entry* find() const {
    Entry* entry = first_;
    while (entry && !(entry->reporting.word && entry->thread == pthread_self())) entry = entry->next;
    return entry;
  }
};

// The words for a host that names none. They are in pinned memory, and last as long as the process.
// A context must be current when one is asked for.
class OwnWords {
 public:
  // Sets `word` to a cleared word that no other launch has, until it is given back.
  bool lend(Int*& word, Error& error) {
    Lock lock(busy_);
    if (!free_ && !allocate(free_, error)) return false;
    word = &free_->value;
    free_ = free_->next;
    *word = 0;
    return true;
  }

  void give_back(Int* word) {
    Lock lock(busy_);
    Entry* entry = reinterpret_cast<Entry*>(word);
    entry->next = free_;
    free_ = entry;
  }

  // Sets `word` to the one word that all launches in the host's CUDA graphs share.
  bool for_graphs(Int*& word, Error& error) {
    Lock lock(busy_);
    if (!for_graphs_ && !allocate(for_graphs_, error)) return false;
    word = &for_graphs_->value;
    return true;
  }

  Int take_from_graphs() {
    Lock lock(busy_);
    return for_graphs_ ? __atomic_exchange_n(&for_graphs_->value, Int(0), __ATOMIC_ACQ_REL) : 0;
  }

 private:
  struct Entry {
    Int value;
    Entry* next;
  };

  Entry *free_, *for_graphs_;
  bool busy_;

  static bool allocate(Entry*& entry, Error& error) {
    RelaxedCapture relaxed;
    void* memory = nullptr;
    if (!KL_CUDA(cuMemHostAlloc, &memory, sizeof(Entry), kHostPortable | kHostMapped)) return false;
    entry = static_cast<Entry*>(memory);
    *entry = {0, nullptr};
    return true;
  }
};

inline ThreadReporting thread_reporting;
inline OwnWords own_words;

// The fault word of one launch, which is one of these:
// - The word that the host has named. The host reads it.
// - Under a stream capture, the word that all graphs share. The host reads it with kl_take_fault.
// - Otherwise, a lent word. The plugin waits for the launch and reads the word, so that the run at fault fails.
class FaultWord {
 public:
  explicit FaultWord(void* stream) : stream_(stream) {}
  FaultWord(const FaultWord&) = delete;
  ~FaultWord() {
    if (is_lent_) own_words.give_back(reporting_.word);
  }

  // Chooses the word, and gives its address. Call it before the launch.
  bool choose(uint64_t& address, Error& error) {
    reporting_ = thread_reporting.get();
    if (!reporting_.word && !choose_own(error)) return false;
    address = uint64_t(reporting_.word);
    return true;
  }

  // Records the host's event, or waits for the launch and reads a lent word. Call it once the launch is queued.
  // It does nothing for a launch that has no word.
  bool follow_launch(Error& error) const {
    if (reporting_.event) return KL_CUDA(cuEventRecord, reporting_.event, stream_);
    if (!is_lent_) return true;
    if (!driver.substitute) {
      RelaxedCapture relaxed;
      if (!KL_CUDA(cuStreamSynchronize, stream_)) return false;
    }
    Int found = acquire(*reporting_.word);
    if (!found) return true;
    return error.fail(
        "a check failed on the value %ld, such as an index that is out of range. "
        "index_checks[%ld] in manifest.json names the check and its line. Pass valid inputs",
        found >> 16, (found & 0xffff) - 1);
  }

 private:
  void* stream_;
  Reporting reporting_{};
  bool is_lent_ = false;

  bool choose_own(Error& error) {
    int is_captured = 0;
    if (!driver.substitute && !KL_CUDA(cuStreamIsCapturing, stream_, &is_captured)) return false;
    if (is_captured) return own_words.for_graphs(reporting_.word, error);
    is_lent_ = own_words.lend(reporting_.word, error);
    return is_lent_;
  }
};

}  // namespace kl

// The launches that follow on this thread report to `word`, which the GPU must be able to write. Null ends that.
KL_EXPORT void kl_report_faults(int64_t* word) { kl::thread_reporting.set({word, nullptr}); }

// The same, and the CUevent `event` is recorded after each launch that has the word.
KL_EXPORT void kl_report_faults_and_record(int64_t* word, void* event) { kl::thread_reporting.set({word, event}); }

// The report of the launches that were captured into a CUDA graph while no word was named, or 0 if there is none.
// Each report is given once.
KL_EXPORT int64_t kl_take_fault() { return kl::own_words.take_from_graphs(); }

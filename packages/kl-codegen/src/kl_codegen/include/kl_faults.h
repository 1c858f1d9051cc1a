// Fault words. A generated kernel that meets an index out of range stores it in one, and the host finds it later.
// The low 16 bits of a word are 1 + the position in the manifest's index_checks, and the rest are the index.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "kl_driver.h"

namespace kl {

// The word that each thread has named. `thread_local` would link the dynamic loader, or use up its static room.
class ThreadWords {
 public:
  void set(Int* word) {
    Lock lock(busy_);
    Entry* entry = find();
    for (Entry* other = first_; other && !entry; other = other->next)
      if (!other->word) entry = other;
    if (!entry && word && (entry = static_cast<Entry*>(malloc(sizeof(Entry))))) {
      entry->next = first_;
      first_ = entry;
    }
    if (entry) *entry = {pthread_self(), word, entry->next};
  }

  Int* get() {
    Lock lock(busy_);
    const Entry* entry = find();
    return entry ? entry->word : nullptr;
  }

 private:
  struct Entry {
    pthread_t thread;
    Int* word;  // Null if the entry is free.
    Entry* next;
  };

  Entry* first_;
  bool busy_;

  Entry* find() const {
    Entry* entry = first_;
    while (entry && !(entry->word && entry->thread == pthread_self())) entry = entry->next;
    return entry;
  }
};

// For a host that names no word, each op has one in pinned memory, which lasts as long as the process.
class OwnWords {
 public:
  // Fails if an earlier launch of `op` has reported. A context must be current.
  bool take(const Op& op, Int*& word, Error& error) {
    if (!acquire(op.own_word) && !allocate(op, error)) return false;
    word = &op.own_word->value;
    Int found = acquire(*word);
    if (!found) return true;
    // The ops after this one may have met the same index, which should not fail further runs.
    for (OwnWord* other = acquire(first_); other; other = other->next) release(other->value, Int(0));
    return error.fail(
        "an earlier launch met the index %ld, which is out of range, so the results of that run are "
        "wrong or hold NaN. index_checks[%ld] in manifest.json names the line. Pass valid indices",
        found >> 16, (found & 0xffff) - 1);
  }

 private:
  OwnWord* first_;
  bool busy_;

  bool allocate(const Op& op, Error& error) {
    Lock lock(busy_);
    if (op.own_word) return true;
    int mode = kCaptureRelaxed;  // Otherwise the allocation would end a stream capture.
    if (!KL_CUDA(cuThreadExchangeStreamCaptureMode, &mode)) return false;
    void* memory = nullptr;
    bool made = KL_CUDA(cuMemHostAlloc, &memory, sizeof(OwnWord), kHostPortable | kHostMapped);
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (!made) return false;
    OwnWord* word = static_cast<OwnWord*>(memory);
    *word = {0, first_};
    release(first_, word);
    release(op.own_word, word);
    return true;
  }
};

inline ThreadWords thread_words;
inline OwnWords own_words;

}  // namespace kl

// The launches that follow on this thread report to `word`, which the GPU must be able to write. Null ends that.
KL_EXPORT void kl_report_faults(int64_t* word) { kl::thread_words.set(word); }

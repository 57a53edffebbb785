// A GPU runs behind its host. Here every kernel runs at once, but the host sees the results as late as it might on a GPU:
// when it waits, when it has polled, or when CUDA's queue of launches would be full.
#pragma once

#include <c10/util/Exception.h>

#include <deque>
#include <functional>
#include <mutex>
#include <string>

namespace pretend {

// As in torch.cuda.set_sync_debug_mode.
enum class SyncDebugMode { quiet, warn, error };

class Queue {
 public:
  SyncDebugMode mode = SyncDebugMode::quiet;

  // Returns the launch's number. `on_finish` runs once the device has come that far.
  int64_t launch(std::function<void()> on_finish = nullptr) {
    std::lock_guard lock(mutex);
    ++launched;
    if (on_finish) unfinished.emplace_back(launched, std::move(on_finish));
    finish(launched - DEPTH);
    return launched;
  }

  // The first answer about an unfinished launch is no. The device then catches up, so that polling ends.
  bool poll(int64_t number) {
    std::lock_guard lock(mutex);
    bool was_finished = number <= finished;
    finish(number);
    return was_finished;
  }

  void wait_for(int64_t number, const std::string& why) {
    if (poll(number)) return;
    TORCH_CHECK(mode != SyncDebugMode::error, "called a synchronizing CUDA operation: ", why);
    if (mode == SyncDebugMode::warn) TORCH_WARN("called a synchronizing CUDA operation: ", why);
  }

  void wait(const std::string& why) { wait_for(launch(), why); }

 private:
  static constexpr int64_t DEPTH = 1024;

  void finish(int64_t number) {
    finished = std::max(finished, number);
    while (!unfinished.empty() && unfinished.front().first <= finished) {
      auto on_finish = std::move(unfinished.front().second);
      unfinished.pop_front();
      on_finish();
    }
  }

  std::recursive_mutex mutex;
  int64_t launched = 0, finished = 0;
  std::deque<std::pair<int64_t, std::function<void()>>> unfinished;
};

inline auto& queue = *new Queue;

}  // namespace pretend

// Runs loops on the calling thread and on whichever helpers turn up.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace batch_rl {

// Treats denormals as zero while it lives, as XLA's own code does. The moments of a unit that never
// fires decay into that range, where arithmetic is many times slower.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | (1 << 24)));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }

 private:
  uint64_t saved_;
#else
  FlushDenormals() {}
#endif
};

// The caller claims tasks from the same counter as its helpers, and waits only for tasks that are
// already running. So it finishes even if no helper ever starts, which happens when all are busy with
// another call. Helpers spin between the loops of one kernel call, since waking a thread takes longer
// than most of those loops. Between calls they sleep.
class Team {
 public:
  explicit Team(int threads) : board_(std::make_shared<Board>()) {
    Roster& all = roster();
    std::unique_lock<std::mutex> lock(all.mutex);
    board_->vacancies = threads - 1;
    try {
      for (; all.helpers < threads - 1; ++all.helpers) std::thread(Serve).detach();
    } catch (const std::system_error&) {  // Fewer threads give the same result.
    }
    all.boards.push_back(board_);
    lock.unlock();
    for (int i = 1; i < threads; ++i) all.wanted.notify_one();
  }
  Team(const Team&) = delete;
  ~Team() {
    board_->closed.store(true, std::memory_order_relaxed);
    std::lock_guard<std::mutex> lock(roster().mutex);
    auto& boards = roster().boards;
    boards.erase(std::find(boards.begin(), boards.end(), board_));
  }

  // Calls task(0) ... task(count - 1), starting them in that order, and returns when all are done.
  template <typename Task>
  void For(int count, const Task& task) {
    Board& board = *board_;
    board.call = [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); };
    board.task = &task;
    board.count = count;
    board.finished.store(0, std::memory_order_relaxed);
    board.unclaimed.store(count, std::memory_order_release);
    while (RunOne(board)) {
    }
    for (int spins = 0; board.finished.load(std::memory_order_acquire) < count;) Relax(spins);
  }

  // For a thread that would otherwise sleep until another sets `done`: it joins that one's teams meanwhile.
  // It gives up if there is none for a while, as when the other thread is compiling.
  static void Volunteer(const std::atomic<bool>& done) {
    using Clock = std::chrono::steady_clock;
    constexpr auto kPatience = std::chrono::milliseconds(2);
    auto until = Clock::now() + kPatience;
    for (int spins = 0; !done.load(std::memory_order_relaxed) && Clock::now() < until; Relax(spins)) {
      std::unique_lock<std::mutex> lock(roster().mutex, std::try_to_lock);
      if (!lock || roster().boards.empty()) continue;
      const std::shared_ptr<Board> board = roster().boards.back();
      lock.unlock();
      Help(*board);
      until = Clock::now() + kPatience, spins = 0;
    }
  }

 private:
  // Shared, because a helper may start after the call has returned.
  struct Board {
    void (*call)(const void*, int) = nullptr;
    const void* task = nullptr;
    int count = 0;
    int vacancies = 0;  // for helpers, under the roster's mutex
    std::atomic<int> unclaimed{0};
    std::atomic<int> finished{0};
    std::atomic<bool> closed{false};
  };

  // The boards of all the teams that exist.
  struct Roster {
    std::mutex mutex;
    std::vector<std::shared_ptr<Board>> boards;
    std::condition_variable wanted;
    int helpers = 0;
  };
  static Roster& roster() {
    static Roster* roster = new Roster;  // Never freed: a kernel may still run while Python exits.
    return *roster;
  }

  // A helper's life.
  static void Serve() {
    Roster& all = roster();
    for (std::unique_lock<std::mutex> lock(all.mutex);;) {
      const auto has_room = [](const auto& board) { return board->vacancies > 0; };
      const auto found = std::find_if(all.boards.begin(), all.boards.end(), has_room);
      if (found == all.boards.end()) {
        all.wanted.wait(lock);
        continue;
      }
      const std::shared_ptr<Board> board = *found;
      --board->vacancies;
      lock.unlock();
      Help(*board);
      lock.lock();
    }
  }

  static bool RunOne(Board& board) {
    int left = board.unclaimed.load(std::memory_order_relaxed);
    while (left > 0) {
      if (board.unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) {
        // The loop cannot end before this task does, so its description is stable.
        board.call(board.task, board.count - left);
        board.finished.fetch_add(1, std::memory_order_release);
        return true;
      }
    }
    return false;
  }

  static void Help(Board& board) {
    FlushDenormals flush;
    for (int spins = 0; !board.closed.load(std::memory_order_relaxed); Relax(spins)) {
      while (RunOne(board)) spins = 0;
    }
  }

  // Gives up the core after a few microseconds, in case the awaited thread needs it. A little later it naps,
  // since the system moves a waiting thread or emulator only to a core that is idle.
  static void Relax(int& spins) {
    constexpr int kPauses = 200, kYields = 50;
    if (spins >= kPauses + kYields) return std::this_thread::sleep_for(std::chrono::microseconds(30));
    if (++spins > kPauses) return std::this_thread::yield();
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  FlushDenormals flush_;
  std::shared_ptr<Board> board_;
};

}  // namespace batch_rl

// A stack that can be left and resumed, for the fibers of host.cpp.
#pragma once

#include <ucontext.h>

#include <memory>

// swapcontext makes a system call, which costs more than most of a kernel's thread. So it is used
// only where the compiler has no jump of its own.
#if defined(__x86_64__) || !defined(__clang__)
#define TE_BUILTIN_JUMP
#endif

namespace te {

class Context {
 public:
  Context() = default;  // of the caller's own stack

  explicit Context(void (*never_returns)()) : stack_(new char[kStackBytes]) {
    getcontext(&state_);
    state_.uc_stack = {stack_.get(), 0, kStackBytes};
    makecontext(&state_, never_returns, 0);
  }

#ifdef TE_BUILTIN_JUMP
  [[gnu::noinline]] void switch_to(Context& other) {
    has_left_ = true;
    if (!__builtin_setjmp(registers_)) other.enter();
  }

 private:
  // ASan would take the jump for an exception, and forget the bounds of the stack's variables.
  [[gnu::noinline, gnu::no_sanitize_address]] void enter() {
    if (has_left_) __builtin_longjmp(registers_, 1);
    setcontext(&state_);
  }

  void* registers_[5];
  bool has_left_ = false;
#else
  void switch_to(Context& other) { swapcontext(&state_, &other.state_); }

 private:
#endif

  static constexpr size_t kStackBytes = 64 << 10;
  std::unique_ptr<char[]> stack_;
  ucontext_t state_;
};

}  // namespace te

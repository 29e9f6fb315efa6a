// A stack that can be left and resumed, for the fibers of host.cpp.
#pragma once

#include <ucontext.h>

#include <memory>

namespace te {

class Context {
 public:
  Context() = default;  // of the caller's own stack

  explicit Context(void (*never_returns)()) : stack_(new char[kStackBytes]) {
    getcontext(&state_);
    state_.uc_stack = {stack_.get(), 0, kStackBytes};
    makecontext(&state_, never_returns, 0);
  }

  // swapcontext makes a system call, which costs more than most of a kernel's thread. GCC's own
  // jump makes none. Clang's gives wrong results across stacks.
#ifndef __clang__
  [[gnu::noipa]] void switch_to(Context& other) {
    has_left_ = true;
    if (!__builtin_setjmp(registers_)) other.enter();
  }

 private:
  // ASan would take the jump for an exception, and forget the bounds of the stack's variables.
  [[gnu::noipa, gnu::no_sanitize_address]] void enter() {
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

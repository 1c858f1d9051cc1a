// Compares two declarations of one thing. Each failed check prints a line.
#pragma once

#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include <string>
#include <type_traits>

static int checks, failures;

template <class A, class B>
void same(const char* what, const A& ours, const B& real) {
  ++checks;
  if (ours == real) return;
  ++failures;
  printf("MISMATCH %s\n", what);
}

#define SAME(ours, real) same(#ours " and " #real, (long long)(ours), (long long)(real))

// How a value is passed: its class in the calling convention, and its size.
template <class T>
std::string passing() {
  if constexpr (std::is_void_v<T>)
    return "void ";
  else if constexpr (std::is_reference_v<T> || std::is_pointer_v<T>)
    return "word8 ";
  else if constexpr (std::is_array_v<T>)
    return std::to_string(std::extent_v<T>) + "x" + passing<std::remove_extent_t<T>>();
  else if constexpr (std::is_floating_point_v<T>)
    return "float" + std::to_string(sizeof(T)) + " ";
  else if constexpr (std::is_class_v<T>)
    return (std::is_trivially_copyable_v<T> ? "struct" : "object") + std::to_string(sizeof(T)) + " ";
  else
    return "word" + std::to_string(sizeof(T)) + " ";
}

template <class R, class... A>
std::string call() {
  return (passing<R>() + ... + passing<A>());
}
template <class R, class... A>
std::string signature(R (*)(A...)) {
  return call<R, A...>();
}
template <class R, class C, class... A>
std::string signature(R (C::*)(A...)) {
  return call<R, A...>();
}
template <class R, class C, class... A>
std::string signature(R (C::*)(A...) const) {
  return call<R, A...>();
}

// In the Itanium ABI, a pointer to a virtual function holds its offset in the table (plus 1, except on Arm).
template <class Method>
long slot(Method method) {
  long words[2];
  memcpy(words, &method, sizeof words);
  return (words[0] | words[1]) & 1 ? words[0] / 8 : -1;
}

template <class Base>
struct Extended : Base {
  virtual void one_more() {}
};

template <class Base>
long slot_count() {
  return slot(&Extended<Base>::one_more);
}

template <class Ours, class Real>
void same_method(const char* what, Ours ours, Real real) {
  same((std::string(what) + ": slot").c_str(), slot(ours), slot(real));
  same((std::string(what) + ": signature").c_str(), signature(ours), signature(real));
}

// A function pointer that we declare as void* is never called, so only its place counts.
template <class Ours, class Real>
void same_type(const char* what) {
  if constexpr (std::is_function_v<std::remove_pointer_t<Ours>>)
    same(what, signature(Ours{}), signature(Real{}));
  else
    same(what, passing<Ours>(), passing<Real>());
}

// For a list of functions that each return a status.
#define SAME_STATUS_CALL(name, ...) same_type<int (*)(__VA_ARGS__), decltype(&::name)>(#name ": signature");

#define SAME_FIELD(Ours, Real, name)                \
  SAME(offsetof(Ours, name), offsetof(Real, name)); \
  same_type<decltype(Ours::name), decltype(Real::name)>(#Ours "::" #name ": type")

#define SAME_LAYOUT(Ours, Real)     \
  SAME(sizeof(Ours), sizeof(Real)); \
  SAME(alignof(Ours), alignof(Real))

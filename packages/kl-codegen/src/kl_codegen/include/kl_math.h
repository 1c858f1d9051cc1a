// The operators of kl_core's expressions, with Python's semantics in 64 bits.
#pragma once

#include <stdint.h>
#include <string.h>

namespace kl {

using Int = int64_t;

// Where Python would raise, an operator sets `fault` and its result means nothing.
struct Math {
  bool fault = false;

  Int fail() {
    fault = true;
    return 1;
  }

  Int add(Int a, Int b) { return __builtin_add_overflow(a, b, &a) ? fail() : a; }
  Int sub(Int a, Int b) { return __builtin_sub_overflow(a, b, &a) ? fail() : a; }
  Int mul(Int a, Int b) { return __builtin_mul_overflow(a, b, &a) ? fail() : a; }

  Int floordiv(Int a, Int b) {
    if (b == 0) return fail();
    if (b == -1) return sub(0, a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }

  Int mod(Int a, Int b) {
    if (b == 0) return fail();
    if (b == -1) return 0;
    Int rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }

  Int pow(Int base, Int exponent) {
    if (exponent < 0) return fail();
    if (base >= -1 && base <= 1) return exponent == 0 ? 1 : exponent % 2 ? base : base * base;
    if (exponent > 63) return fail();
    Int power = 1;
    while (exponent--) power = mul(power, base);
    return power;
  }

  Int next_power_of_2(Int n) {
    if (n <= 1) return n == 1;
    return n > Int(1) << 62 ? fail() : Int(1) << (64 - __builtin_clzll(n - 1));
  }

  template <class T>
  static T min(T a, T b) {
    return b < a ? b : a;
  }
  template <class T>
  static T max(T a, T b) {
    return b > a ? b : a;
  }

  double truediv(double a, double b) { return b == 0 ? fail() : a / b; }
  double sqrt(double a) { return a < 0 ? fail() : __builtin_sqrt(a); }
  double log2(double a) { return a <= 0 ? fail() : __builtin_log2(a); }

  double float_pow(double a, double b) {
    double power = __builtin_pow(a, b);
    return __builtin_isfinite(a) && __builtin_isfinite(b) && !__builtin_isfinite(power) ? fail() : power;
  }

  Int trunc(double a) { return a >= -0x1p63 && a < 0x1p63 ? Int(a) : fail(); }
  Int floor(double a) { return trunc(__builtin_floor(a)); }
  Int ceil(double a) { return trunc(__builtin_ceil(a)); }
  Int round(double a) { return trunc(__builtin_nearbyint(a)); }
};

inline uint32_t float_bits(double value) {
  float narrow = float(value);
  uint32_t bits;
  memcpy(&bits, &narrow, sizeof bits);
  return bits;
}

// IEEE half precision, rounded once, to nearest even.
inline uint16_t half_bits(double value) {
  uint16_t sign = __builtin_signbit(value) ? 0x8000 : 0;
  double size = __builtin_fabs(value);
  if (size != size) return sign | 0x7e00;
  if (size >= 65520) return sign | 0x7c00;
  int exponent = 0;  // Counted from that of the subnormals, whose step is 2^-24.
  for (size *= 0x1p24; size >= 2048; size /= 2) ++exponent;
  return sign | uint16_t((exponent << 10) + int(__builtin_nearbyint(size)));
}

}  // namespace kl

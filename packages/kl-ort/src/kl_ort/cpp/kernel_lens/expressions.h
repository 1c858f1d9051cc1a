// Evaluates the manifest's expressions, such as ["floordiv", ["add", "n", 127], 128].
#pragma once

#include <map>
#include <optional>

#include "files.h"
#include "kl_math.h"

namespace kernel_lens {

// The value of each symbol.
using Sizes = std::map<std::string, int64_t>;

class Evaluator {
 public:
  explicit Evaluator(Sizes sizes) : sizes_(std::move(sizes)) {}

  // The value of an expression that is no float. It throws where Python would raise, as for a division by zero.
  int64_t operator()(const Json& expression) {
    math_.fault = false;
    int64_t value = evaluate(expression);
    if (math_.fault) throw std::runtime_error(expression.dump() + " has no value at " + Json(sizes_).dump());
    return value;
  }

 private:
  Sizes sizes_;
  kl::Math math_;

  // The value as a JSON number, which is an integer or a double.
  Json evaluate(const Json& expression) {
    if (expression.is_number()) return expression;
    if (expression.is_string()) return sizes_.at(expression);
    const std::string op = expression.at(0);
    if (op == "float") return parse_float(expression.at(1));
    const Json a = evaluate(expression.at(1));
    if (op == "select") return evaluate(expression.at(a != 0 ? 2 : 3));
    if (op == "and") return int64_t(a != 0 && evaluate(expression.at(2)) != 0);
    if (op == "or") return int64_t(a != 0 || evaluate(expression.at(2)) != 0);
    const Json b = expression.size() > 2 ? evaluate(expression.at(2)) : Json(0);
    if (a.is_number_integer() && b.is_number_integer())
      if (std::optional<int64_t> exact = on_integers(op, a, b)) return *exact;
    return on_floats(op, a, b);
  }

  static double parse_float(const std::string& text) {
    if (text == "nan" || text == "inf" || text == "-inf") return std::stod(text);
    return Json::parse(text);  // Unlike std::stod, it ignores the program's locale.
  }

  template <class Number>
  static std::optional<int64_t> compare(const std::string& op, Number a, Number b) {
    if (op == "eq") return a == b;
    if (op == "ne") return a != b;
    if (op == "lt") return a < b;
    if (op == "le") return a <= b;
    return std::nullopt;
  }

  // No value for an operator that gives a float.
  std::optional<int64_t> on_integers(const std::string& op, int64_t a, int64_t b) {
    if (op == "add") return math_.add(a, b);
    if (op == "sub") return math_.sub(a, b);
    if (op == "mul") return math_.mul(a, b);
    if (op == "floordiv") return math_.floordiv(a, b);
    if (op == "mod") return math_.mod(a, b);
    if (op == "min") return math_.min(a, b);
    if (op == "max") return math_.max(a, b);
    if (op == "pow") return math_.pow(a, b);
    if (op == "next_power_of_2") return math_.next_power_of_2(a);
    if (op == "bit_and") return a & b;
    if (op == "bit_or") return a | b;
    if (op == "bit_xor") return a ^ b;
    if (op == "not") return a == 0;
    if (op == "floor" || op == "ceil" || op == "trunc" || op == "round") return a;
    return compare(op, a, b);
  }

  Json on_floats(const std::string& op, double a, double b) {
    if (op == "add") return a + b;
    if (op == "sub") return a - b;
    if (op == "mul") return a * b;
    if (op == "min") return math_.min(a, b);
    if (op == "max") return math_.max(a, b);
    if (op == "to_float") return a;
    if (op == "truediv") return math_.truediv(a, b);
    if (op == "float_pow") return math_.float_pow(a, b);
    if (op == "sqrt") return math_.sqrt(a);
    if (op == "log2") return math_.log2(a);
    if (op == "floor") return math_.floor(a);
    if (op == "ceil") return math_.ceil(a);
    if (op == "trunc") return math_.trunc(a);
    if (op == "round") return math_.round(a);
    if (std::optional<int64_t> answer = compare(op, a, b)) return *answer;
    throw std::runtime_error("the manifest has the unknown operator " + op);
  }
};

}  // namespace kernel_lens

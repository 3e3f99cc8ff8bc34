// The vocabulary of a graph. Nodes are types, so equal nodes are one node.
#pragma once

#include <concepts>
#include <utility>

#include "ropekit/device/portable.hpp"
#include "ropekit/elementwise/convert.hpp"

namespace ropekit::elementwise {

// An element of the k-th input tensor.
template <int k, class T>
struct Input {
  using Type = T;
};

// The k-th run-time scalar.
template <int k, class T = float>
struct Scalar {
  using Type = T;
};

// Operation{}(arguments...), where Operation is any empty function object whose call is marked
// ROPEKIT_OPERATION. It must have no side effects.
template <class Operation, class... Arguments>
struct Bind {
  using Type = decltype(std::declval<Operation>()(std::declval<typename Arguments::Type>()...));
};

// The nodes whose values are stored, one for each output tensor.
template <class... Outputs>
struct Graph {};

namespace detail {

template <class To, Round mode>
struct Converter {
  template <class From>
  ROPEKIT_OPERATION To operator()(From value) const {
    return convert<To, mode>(value);
  }
};

struct Sum {
  template <std::floating_point T>
  ROPEKIT_OPERATION T operator()(T a, T b) const {
    return a + b;
  }
};

struct Difference {
  template <std::floating_point T>
  ROPEKIT_OPERATION T operator()(T a, T b) const {
    return a - b;
  }
};

struct Product {
  template <std::floating_point T>
  ROPEKIT_OPERATION T operator()(T a, T b) const {
    return device::detail::multiply(a, b);
  }

  template <std::floating_point T>
  ROPEKIT_OPERATION Complex<T> operator()(Complex<T> a, T b) const {
    return {(*this)(a.real, b), (*this)(a.imag, b)};
  }
};

struct Negation {
  template <std::floating_point T>
  ROPEKIT_OPERATION T operator()(T a) const {
    return -a;
  }
};

}  // namespace detail

// A cast to an integer saturates, and turns NaN into 0. A complex value is cast part by part.
template <class To, class Node, Round mode = Round::none>
using Cast = std::conditional_t<std::is_same_v<To, typename Node::Type>, Node,
                                Bind<detail::Converter<To, mode>, Node>>;

// Arithmetic on two floats or two doubles, each step rounded. Mul also scales a complex by a real.
template <class A, class B>
using Add = Bind<detail::Sum, A, B>;
template <class A, class B>
using Sub = Bind<detail::Difference, A, B>;
template <class A, class B>
using Mul = Bind<detail::Product, A, B>;
template <class A>
using Neg = Bind<detail::Negation, A>;

}  // namespace ropekit::elementwise

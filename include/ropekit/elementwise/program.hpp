// Turns a graph into straight-line code for one element.
#pragma once

#include <initializer_list>
#include <tuple>

#include "ropekit/elementwise/graph.hpp"

namespace ropekit::elementwise::detail {

template <class... Nodes>
struct List {
  template <class Node>
  static constexpr bool kHas = (std::is_same_v<Node, Nodes> || ...);
  template <class Node>
  using With = List<Nodes..., Node>;
};

template <class Node>
struct ArgumentsOf {
  using Type = List<>;
};
template <class Operation, class... Arguments>
struct ArgumentsOf<Bind<Operation, Arguments...>> {
  using Type = List<Arguments...>;
};

// Lists each distinct node once, after its arguments. That merges shared subexpressions, and the
// compiler's register allocator does the rest of the scheduling.
template <class Done, class Pending>
struct Schedule {
  using Type = Done;
};
template <class Done, class Node, class... Rest>
struct Schedule<Done, List<Node, Rest...>> {
  static constexpr bool kIsDone = Done::template kHas<Node>;
  using Needs = std::conditional_t<kIsDone, List<>, typename ArgumentsOf<Node>::Type>;
  using Before = typename Schedule<Done, Needs>::Type;
  using After = std::conditional_t<kIsDone, Done, typename Before::template With<Node>>;
  using Type = typename Schedule<After, List<Rest...>>::Type;
};

// A node's number if it is a leaf of this kind, Input or Scalar. Else -1.
template <template <int, class> class Leaf, class Node>
inline constexpr int kNumber = -1;
template <template <int, class> class Leaf, int k, class T>
inline constexpr int kNumber<Leaf, Leaf<k, T>> = k;

template <int k, int... numbers>
constexpr size_t position_of() {
  static_assert((int{numbers == k} + ...) == 1,
                "number the inputs, and the scalars, from 0 with no gap and with one type each");
  size_t position = 0;
  for (const int number : {numbers...}) {
    if (number == k) break;
    ++position;
  }
  return position;
}

// The leaves of one kind, in the order of their numbers.
template <template <int, class> class Leaf, class Nodes>
struct Leaves;
template <template <int, class> class Leaf, class... Nodes>
struct Leaves<Leaf, List<Nodes...>> {
  template <int k>
  struct Numbered {
    using Type =
        std::tuple_element_t<position_of<k, kNumber<Leaf, Nodes>...>(), std::tuple<Nodes...>>;
  };
  template <int... k>
  static auto ordered(std::integer_sequence<int, k...>) -> List<typename Numbered<k>::Type...>;
  static constexpr int kCount = (int{kNumber<Leaf, Nodes> >= 0} + ...);
  using Type = decltype(ordered(std::make_integer_sequence<int, kCount>{}));
};

template <class Node>
struct Slot {
  typename Node::Type value;
};

template <class... Nodes>
struct Values : Slot<Nodes>... {};

template <class Node>
ROPEKIT_OPERATION auto& value_of(Slot<Node>& slot) {
  return slot.value;
}
template <class Node>
ROPEKIT_OPERATION const auto& value_of(const Slot<Node>& slot) {
  return slot.value;
}

// Member by member, because g++ does not vectorise a loop that copies whole structs.
template <class T>
ROPEKIT_OPERATION void assign(T& to, const T& from) {
  if constexpr (kIs16BitFloat<T>) {
    to.bits = from.bits;
  } else if constexpr (requires { to.real; }) {
    assign(to.real, from.real);
    assign(to.imag, from.imag);
  } else {
    to = from;
  }
}

// A node may be stored twice, so an output is known by its number.
template <int k, class Node>
struct Output {
  using Type = typename Node::Type;
  using Source = Node;
};

// Where an Input or an Output stands among a call's tensors: the outputs come first.
template <int outputs, class Operand>
inline constexpr int kPlace = -1;
template <int outputs, int k, class T>
inline constexpr int kPlace<outputs, Input<k, T>> = outputs + k;
template <int outputs, int k, class Node>
inline constexpr int kPlace<outputs, Output<k, Node>> = k;

template <class Nodes, class Outputs, class Inputs, class Scalars>
struct Program;

template <class... Nodes, class... Outs, class... Ins, class... Scalars>
struct Program<List<Nodes...>, List<Outs...>, List<Ins...>, List<Scalars...>> {
  using Outputs = List<Outs...>;
  using Inputs = List<Ins...>;
  using ScalarValues = Values<Scalars...>;
  using Registers = Values<Nodes...>;

  static constexpr int kOutputs = sizeof...(Outs);
  static constexpr int kInputs = sizeof...(Ins);
  static constexpr int kScalars = sizeof...(Scalars);
  static constexpr int kOperands = kOutputs + kInputs;
  static constexpr int32_t kDTypes[] = {kDType<typename Outs::Type>...,
                                        kDType<typename Ins::Type>...};
  static_assert(((kDType<typename Outs::Type> != ROPEKIT_NO_DTYPE) && ...) &&
                    ((kDType<typename Ins::Type> != ROPEKIT_NO_DTYPE) && ...),
                "every input and output must have one of the element types");

  template <class... Given>
  static ScalarValues scalars(Given... given) {
    return {{static_cast<typename Scalars::Type>(given)}...};
  }

  // Computes every node, given registers that hold the inputs.
  static ROPEKIT_OPERATION void evaluate(Registers& registers,
                                         [[maybe_unused]] const ScalarValues& given) {
    ((value_of<Scalars>(registers) = value_of<Scalars>(given)), ...);
    (compute(registers, Nodes{}), ...);
  }

  // Element i of operands that are each contiguous. All loads precede all stores.
  static ROPEKIT_OPERATION void run_element(char* const* data, int64_t i,
                                            const ScalarValues& given) {
    Registers registers;
    (assign(value_of<Ins>(registers), elements<Ins>(data)[i]), ...);
    evaluate(registers, given);
    (assign(elements<Outs>(data)[i], value_of<typename Outs::Source>(registers)), ...);
  }

 private:
  template <class Operand>
  static ROPEKIT_OPERATION auto* elements(char* const* data) {
    return reinterpret_cast<typename Operand::Type*>(data[kPlace<kOutputs, Operand>]);
  }

  template <class Leaf>
  static ROPEKIT_OPERATION void compute(Registers& /*registers*/, Leaf /*leaf*/) {}

  template <class Operation, class... Arguments>
  static ROPEKIT_OPERATION void compute(Registers& registers, Bind<Operation, Arguments...> node) {
    value_of<decltype(node)>(registers) = Operation{}(value_of<Arguments>(registers)...);
  }
};

template <class Graph>
struct Compile;

template <class... Roots>
struct Compile<Graph<Roots...>> {
  static_assert(sizeof...(Roots) > 0, "a graph needs an output");
  using Nodes = typename Schedule<List<>, List<Roots...>>::Type;

  template <int... k>
  static auto numbered(std::integer_sequence<int, k...>) -> List<Output<k, Roots>...>;
  using Outputs = decltype(numbered(std::make_integer_sequence<int, sizeof...(Roots)>{}));

  using Type = Program<Nodes, Outputs, typename Leaves<Input, Nodes>::Type,
                       typename Leaves<Scalar, Nodes>::Type>;
};

template <class Graph>
using ProgramOf = typename Compile<Graph>::Type;

}  // namespace ropekit::elementwise::detail

#include "bindings/plan_cache.hpp"

#include <array>
#include <bit>

#include "bindings/arrays.hpp"
#include "bindings/names.hpp"
#include "bindings/record.hpp"
#include "core/error.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

// All that a plan may depend on, as a string of words: numbers by their values, containers by
// their items, tensors by their metadata and autocast's setting, and other objects by address.
class Key {
 public:
  // `held` receives the objects whose addresses are in the key.
  explicit Key(std::span<PyObject* const> arguments, std::vector<nb::object>* held = nullptr)
      : held_(held) {
    for (const nb::handle argument : arguments) add(argument);
  }

  // False if the arguments are too many, or have a tensor that is a subclass or has no memory.
  [[nodiscard]] bool is_complete() const { return is_complete_; }

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), count_ * sizeof(int64_t)};
  }

 private:
  void add_word(int64_t word) {
    is_complete_ = is_complete_ && count_ < words_.size();
    if (is_complete_) words_[count_++] = word;
  }

  void add_address(nb::handle object) {
    add_word(reinterpret_cast<intptr_t>(object.ptr()));
    if (held_ != nullptr) held_->push_back(nb::borrow(object));
  }

  // Each value starts with its type, so that different arguments never give the same words.
  void add(nb::handle value) {  // NOLINT(misc-no-recursion): it ends when the words are full
    add_address(value.type());
    if (!is_complete_) return;
    PyObject* const object = value.ptr();
    if (PyTuple_Check(object) || PyList_Check(object)) {
      const Py_ssize_t size = PySequence_Fast_GET_SIZE(object);
      add_word(size);
      for (Py_ssize_t i = 0; i < size; ++i) add(PySequence_Fast_GET_ITEM(object, i));
    } else if (PyDict_CheckExact(object)) {
      add_word(PyDict_GET_SIZE(object));
      for (const auto [name, item] : nb::borrow<nb::dict>(value)) {
        add(name);
        add(item);
      }
    } else if (PyLong_CheckExact(object)) {
      int overflow = 0;
      add_word(PyLong_AsLongLongAndOverflow(object, &overflow));
      is_complete_ = is_complete_ && overflow == 0;
    } else if (PyFloat_CheckExact(object)) {
      add_word(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
    } else if (const Kind kind = kind_of(value); kind == Kind::not_an_array) {
      add_address(value);
    } else {
      is_complete_ = kind == Kind::torch;
      if (is_complete_) add_tensor(value);
    }
  }

  void add_tensor(nb::handle tensor) {
    ropekit_tensor view;
    try {
      is_complete_ = try_view(tensor, "a tensor", view);
    } catch (const Error&) {  // ropekit doesn't take its type or its device
      is_complete_ = false;
    }
    if (!is_complete_) return;
    add_word(view.dtype);
    add_word(view.device.type == ROPEKIT_CPU ? -1 : view.device.index);
    add_word(view.ndim);
    for (int dim = 0; dim < view.ndim; ++dim) add_word(view.shape[dim]);
    if (!has_tensor_) add_autocast(view.device.type == ROPEKIT_CPU);
    has_tensor_ = true;
  }

  void add_autocast(bool on_cpu) {
    const nb::handle device = on_cpu ? interned<"cpu">() : interned<"cuda">();
    // The first question is the quicker one.
    const bool is_on =
        imported<"ropekit._torch.internals", "any_autocast_enabled">()().is(Py_True) &&
        imported<"torch", "is_autocast_enabled">()(device).is(Py_True);
    add_address(is_on ? imported<"torch", "get_autocast_dtype">()(device) : nb::none());
  }

  std::vector<nb::object>* held_;
  bool is_complete_ = true;
  bool has_tensor_ = false;
  size_t count_ = 0;
  std::array<int64_t, 128> words_;
};

}  // namespace

nb::object PlanCache::get(std::span<PyObject* const> arguments) {
  if (const Key key(arguments); key.is_complete()) {
    const auto found = entries_.find(key.bytes());
    if (found != entries_.end()) return found->second.plan;
  }
  Entry entry;
  entry.plan =
      checked(PyObject_Vectorcall(function_.ptr(), arguments.data(), arguments.size(), nullptr));
  const Key key(arguments, &entry.held);
  if (key.is_complete() && !nb::isinstance<nb::str>(entry.plan)) {
    // Freeing an object can run Python code, and so another thread. The map must be whole then.
    Entries dropped;
    if (entries_.size() == kMaxEntries) dropped.swap(entries_);
    entries_.emplace(key.bytes(), entry);
  }
  return entry.plan;
}

void bind_plan_cache(nb::module_& module) {
  nb::class_<PlanCache>(module, "PlanCache")
      .def(nb::init<nb::object>())
      .def("get", [](PlanCache& cache, const nb::tuple& arguments) {
        return cache.get(items_of(arguments));
      });
}

}  // namespace ropekit::python

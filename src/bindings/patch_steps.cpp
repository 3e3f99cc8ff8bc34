// A decode step is bound by the host, and between PyTorch's calls Python runs from cold caches, at
// about a microsecond a function. So the usual case of each step runs here. Python still makes
// every plan; these functions only check that one applies, and pass the tensors on.
//
// Each returns a null object for anything else, before it has changed anything. The Python function
// of the same name then takes the call.
#include "bindings/patch_steps.hpp"

#include <algorithm>
#include <array>

#include "bindings/arrays.hpp"
#include "bindings/names.hpp"
#include "bindings/plan_cache.hpp"
#include "bindings/record.hpp"
#include "bindings/routes.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

using Arguments = std::span<PyObject* const>;

// dictionary.get(kName)
template <Name kName>
nb::handle item(nb::handle dictionary) {
  PyObject* const value = PyDict_GetItem(dictionary.ptr(), interned<kName>().ptr());
  return value != nullptr ? value : Py_None;
}

bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) != 0; }

bool is_tensor(nb::handle value) { return kind_of(value) == Kind::torch; }

// The guards on a model's code, as in _modules.py and _reads.py.

bool has_hooks(nb::handle own) {
  const nb::handle all = imported<"torch.nn.modules.module", "__dict__">();
  return std::ranges::any_of(
      std::array{item<"_forward_hooks">(own), item<"_forward_pre_hooks">(own),
                 item<"_backward_hooks">(own), item<"_backward_pre_hooks">(own),
                 item<"_global_forward_hooks">(all), item<"_global_forward_pre_hooks">(all),
                 item<"_global_backward_hooks">(all), item<"_global_backward_pre_hooks">(all)},
      is_true);
}

bool still_holds(nb::handle reads) {
  if (!attribute<"obstacle">(reads).is_none()) return false;
  const nb::object watched = attribute<"watched">(reads);
  return std::ranges::all_of(items_of(watched), [](nb::handle read) {
    const Arguments parts = items_of(read);  // an owner, an attribute's name and its value
    return nb::getattr(parts[0], parts[1], nb::none()).is(parts[2]);
  });
}

// What Python has recorded of the module's class, or null.
template <Name kRecord>
nb::object known_of(nb::handle module) {
  const nb::handle record = imported<"ropekit.integrations._modules", kRecord>();
  return nb::borrow(PyDict_GetItem(record.ptr(), module.type().ptr()));
}

nb::object fields_of(nb::handle module, nb::handle reads) {
  const nb::object own = attribute<"__dict__">(module);
  if (has_hooks(own) || !still_holds(reads)) return {};
  for (const nb::handle method : nb::borrow<nb::list>(attribute<"methods">(reads))) {
    if (PyDict_Contains(own.ptr(), method.ptr()) != 0) return {};
  }
  nb::dict fields;
  for (const nb::handle name : nb::borrow<nb::list>(attribute<"fields">(reads))) {
    // Module.__getattr__ is a Python function, so the usual places are tried first.
    nb::handle value = PyDict_GetItem(own.ptr(), name.ptr());
    if (!value.is_valid()) value = PyDict_GetItem(item<"_parameters">(own).ptr(), name.ptr());
    fields[name] = value.is_valid() ? nb::borrow(value) : nb::getattr(module, name, nb::none());
  }
  return fields;
}

bool writes_nothing(nb::handle module) {
  const nb::object forward = known_of<"trusted_forwards">(module);
  if (!forward.is_valid() || !attribute<"forward">(module.type()).is(forward)) return false;
  const nb::object own = attribute<"__dict__">(module);
  if (has_hooks(own) || !item<"forward">(own).is_none() || is_true(item<"inplace">(own))) {
    return false;
  }
  const nb::handle children = item<"_modules">(own);
  if (!PyDict_Check(children.ptr())) return false;
  for (const auto [name, child] : nb::borrow<nb::dict>(children)) {
    if (!child.is_none() && !writes_nothing(child)) return false;
  }
  return true;
}

// Deferred values and their plans, as in _deferred.py and _plan.py.

nb::handle deferred_type() { return imported<"ropekit.integrations._deferred", "Deferred">(); }

bool is_plan(nb::handle state) {
  return state.type().is(imported<"ropekit.integrations._plan", "Plan">());
}

// A deferred value's plan, or its tensor once that is computed. Anything else stays as it is.
nb::object state_of(nb::handle value) {
  return value.type().is(deferred_type()) ? attribute<"state">(value) : nb::borrow(value);
}

struct Operands {
  nb::object x;
  nb::object weight = nb::none();
  nb::object bias = nb::none();
  nb::object tables = nb::tuple();
};

// Those of a pending value, if it has one piece. Otherwise x is null.
Operands operands_of(nb::handle deferred) {
  const auto pieces = nb::borrow<nb::list>(attribute<"operands">(deferred));
  if (pieces.size() != 1) return {};
  const Arguments parts = items_of(pieces[0]);
  return {nb::borrow(parts[0]), nb::borrow(parts[1]), nb::borrow(parts[2]), nb::borrow(parts[3])};
}

// Those that a step starts from: the value's own if it follows them, and else just the tensor.
Operands inputs_of(nb::handle value, nb::handle state, nb::handle follows) {
  if (follows.is(Py_True)) return operands_of(value);
  return is_tensor(state) ? Operands{.x = nb::borrow(state)} : Operands{};
}

void assign(nb::handle deferred, nb::handle state, nb::handle operands, nb::handle view_of) {
  nb::setattr(deferred, interned<"state">(), state);
  nb::setattr(deferred, interned<"operands">(), operands);
  nb::setattr(deferred, interned<"view_of">(), view_of);
}

nb::object defer(nb::handle plan, const Operands& operands, nb::handle view_of = nb::none()) {
  auto* const type = reinterpret_cast<PyTypeObject*>(deferred_type().ptr());
  nb::object deferred = checked(type->tp_new(type, nb::tuple().ptr(), nullptr));
  nb::list pieces;
  pieces.append(nb::make_tuple(operands.x, operands.weight, operands.bias, operands.tables));
  assign(deferred, plan, pieces, view_of);
  return deferred;
}

// Calls a function that is decorated with _plan.cached.
template <Name kModule, Name kName, class... Handles>
nb::object cached(const Handles&... arguments) {
  static PlanCache* cache = nullptr;
  if (cache == nullptr) {
    cache = nb::cast<PlanCache*>(attribute<"cache">(imported<kModule, kName>()));
  }
  return cache->get(std::array<PyObject*, sizeof...(Handles)>{arguments.ptr()...});
}

nb::tuple tuple_of(Arguments values, nb::object (*change)(nb::handle)) {
  const auto size = static_cast<Py_ssize_t>(values.size());
  auto result = nb::steal<nb::tuple>(checked(PyTuple_New(size)).release());
  for (Py_ssize_t i = 0; i < size; ++i) {
    PyTuple_SET_ITEM(result.ptr(), i, change(values[i]).release().ptr());
  }
  return result;
}

// The steps.

nb::object norm(Arguments arguments, const nb::dict& /*keywords*/) {
  const nb::handle name = arguments[0], module = arguments[1], x = arguments[2];
  const nb::handle widens = arguments[3];
  const nb::object reads = known_of<"known_reads">(module);
  const nb::object fields = reads.is_valid() ? fields_of(module, reads) : nb::object();
  if (!fields.is_valid()) return {};
  const nb::object state = state_of(x);
  const nb::object step =
      cached<"ropekit.integrations._plan", "normed">(name, reads, fields, state, widens);
  if (nb::isinstance<nb::str>(step)) return {};
  if (is_true(attribute<"weight_offset">(step)) || is_true(attribute<"needs_out">(step))) return {};
  Operands operands = inputs_of(x, state, attribute<"follows">(step));
  if (!operands.x.is_valid()) return {};
  const auto field = [&](const nb::object& key) {
    return key.is_none() ? key : nb::object(fields[key]);
  };
  operands.weight = field(attribute<"weight">(step));
  operands.bias = field(attribute<"bias">(step));
  return defer(attribute<"plan">(step), operands);
}

nb::object projection(Arguments arguments, const nb::dict& /*keywords*/) {
  const nb::handle module = arguments[1];
  return writes_nothing(module) ? nb::borrow(module) : nb::object();
}

nb::object view(Arguments arguments, const nb::dict& keywords) {
  const nb::handle x = arguments[0], name = arguments[1];
  const Arguments rest = arguments.subspan(2);
  const nb::object plan = state_of(x);
  if (!is_plan(plan) || keywords.size() != 0 || !is_true(attribute<"is_norm_alone">(plan))) {
    return {};
  }
  // Python turns `view` into `reshape`, unless it is given a type.
  const bool is_view = name.is(interned<"view">());
  if (is_view && (rest.empty() || nb::isinstance(rest[0], imported<"torch", "dtype">()))) return {};
  const nb::tuple given = tuple_of(rest, [](nb::handle each) { return nb::borrow(each); });
  Operands operands = operands_of(x);
  const nb::object method = nb::getattr(operands.x, is_view ? interned<"reshape">() : name);
  operands.x = checked(PyObject_Call(method.ptr(), given.ptr(), nullptr));
  const nb::object viewed = cached<"ropekit.integrations._plan", "viewed">(
      plan, name, given, attribute<"shape">(operands.x));
  if (viewed.is_none()) return {};
  return defer(viewed, operands, nb::make_tuple(x, name, given, keywords));
}

// For a call that gives its data, and then cos and sin, by position.
nb::object rotate(Arguments arguments, const nb::dict& keywords) {
  const nb::handle rotation = arguments[0], is_exact = arguments[1], function = arguments[3];
  const Arguments given = arguments.subspan(4);
  if (!attribute<"function">(rotation).is(function)) return {};
  if (!still_holds(attribute<"reads">(rotation))) return {};
  const nb::tuple states = tuple_of(given, state_of);
  const nb::object steps =
      cached<"ropekit.integrations._plan", "rotated">(rotation, is_exact, states, keywords);
  if (nb::isinstance<nb::str>(steps)) return {};
  const size_t count = nb::len(steps);
  if (given.size() < count + 2 || !is_tensor(given[count]) || !is_tensor(given[count + 1])) {
    return {};
  }
  const nb::tuple tables = nb::make_tuple(nb::handle(given[count]), nb::handle(given[count + 1]));
  std::array<nb::object, 2> results;
  for (size_t i = 0; i < count; ++i) {
    const Arguments step = items_of(PyList_GET_ITEM(steps.ptr(), i));  // a plan, and `follows`
    Operands operands = inputs_of(given[i], states[i], step[1]);
    if (!operands.x.is_valid()) return {};
    operands.tables = tables;
    results[i] = defer(step[0], operands);
  }
  return count == 1 ? results[0] : nb::make_tuple(results[0], results[1]);
}

// Computes q, or q and k, if one call takes their operands as they are. k may be null.
bool compute(nb::handle q, nb::handle k) {
  const nb::object launch = cached<"ropekit.integrations._launch", "launch_of">(
      state_of(q), k.is_valid() ? state_of(k) : nb::none());
  const nb::object blank = launch.is_none() ? launch : attribute<"ready_call">(launch);
  if (blank.is_none()) return false;
  const Operands of_q = operands_of(q);
  const Operands of_k = k.is_valid() ? operands_of(k) : Operands{.x = nb::none()};
  const Arguments tables = items_of(of_q.tables);
  if (k.is_valid() && !std::ranges::equal(tables, items_of(of_k.tables))) return false;

  Record call(items_of(blank));
  call.set<"q">(of_q.x);
  call.set<"q_weight">(of_q.weight);
  call.set<"q_bias">(of_q.bias);
  call.set<"k">(of_k.x);
  call.set<"k_weight">(of_k.weight);
  call.set<"k_bias">(of_k.bias);
  if (!tables.empty()) {
    call.set<"cos">(tables[0]);
    call.set<"sin">(tables[1]);
  }
  const nb::object results = dispatch(call);

  const auto finish = [](nb::handle deferred, nb::handle tensor) {
    assign(deferred, tensor, nb::tuple(), nb::none());
    nb::setattr(deferred, interned<"halves">(), nb::none());
  };
  finish(q, results[0]);
  if (k.is_valid()) finish(k, results[1]);
  const nb::object log = attribute<"log">(imported<"ropekit.integrations._report", "running">());
  if (PyDict_Update(log.ptr(), attribute<"steps">(launch).ptr()) != 0) throw nb::python_error();
  return true;
}

nb::object settle(Arguments values, const nb::dict& /*keywords*/) {
  std::array<nb::handle, 2> pending;
  size_t count = 0;
  for (const nb::handle value : values) {
    if (PyTuple_Check(value.ptr())) return {};  // it may hold deferred values
    if (!is_plan(state_of(value))) continue;
    if (count == 2 || value.is(pending[0]) || !attribute<"view_of">(value).is_none()) return {};
    pending[count++] = value;
  }
  if (count != 0 && !compute(pending[0], pending[1])) return {};
  return tuple_of(values, state_of);
}

// Autocast leaves all but float32 as it is.
nb::object for_attention(Arguments arguments, const nb::dict& keywords) {
  const nb::object q = state_of(arguments[1]);
  if (is_plan(q) && attribute<"dtype">(q).is(imported<"torch", "float32">())) return {};
  return settle(arguments.subspan(1), keywords);
}

template <Name kName, auto kFastPath, size_t kMinArguments>
nb::object step() {
  return nb::cpp_function([](const nb::args& arguments, const nb::kwargs& keywords) {
    core::require_type(arguments.size() >= kMinArguments, kName.text, " needs more arguments");
    nb::object result = kFastPath(items_of(arguments), keywords);
    if (result.is_valid()) return result;
    const nb::handle in_python = imported<"ropekit.integrations._steps", kName>();
    return checked(PyObject_Call(in_python.ptr(), arguments.ptr(), keywords.ptr()));
  });
}

}  // namespace

void bind_patch_steps(nb::module_& module) {
  module.attr("PATCH_STEPS") =
      nb::make_tuple(step<"norm", norm, 5>(), step<"projection", projection, 3>(),
                     step<"view", view, 2>(), step<"rotate", rotate, 4>(),
                     step<"settle", settle, 0>(), step<"for_attention", for_attention, 3>());
}

}  // namespace ropekit::python

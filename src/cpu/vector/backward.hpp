// The backward pass of a norm and a rotation, over a range of tokens. Each root is visited twice,
// to sum and then to write; the second visit finds its data in the cache.
#pragma once

#include "cpu/vector/staged.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

template <class Real>
class Backward {
 public:
  Backward(const core::Job& job, const core::NormBackward& backward, Real* weight_grads)
      : job_(job), backward_(backward), weight_grads_(weight_grads), tile_(job, false) {}

  void run(uint32_t begin, uint32_t end) {
    for (; begin < end; ++begin) {
      tile_.take(begin, end);
      for (const uint32_t index : {core::kQ, core::kK}) {
        for_roots(job_.problem.operands[index], job_.stages.norms[index],
                  [&](uint32_t first, uint32_t last) { root(index, first, last); });
      }
    }
  }

 private:
  using Values = Vector<Real>;

  struct Root {
    LongSum<Real> squares;
    LongSum<Real> alignment;
    core::NormSlope<Real> slope{};
    bool summed = false;
  };

  // Receives the gradient of the norm's result.
  struct Sink {
    Root& root;
    AnyRow<Real> input;
    Weights<AnyRow<Real>> weights;
    AnyRow<Real> input_grad;
    DenseRow<Real> weight_grad;

    [[gnu::noinline]] void write(size_t channel, uint32_t count, Values grad) const {
      const Values x = input.read(channel, count);
      const Values weight = weights.read(channel, count);
      if (!root.summed) {
        root.squares.add(x * x);
        root.alignment.add(grad * weight * x);
        return;
      }
      input_grad.write(channel, count, root.slope.input_grad(x, grad, weight));
      weight_grad.write(channel, count,
                        weight_grad.read(channel, count) + root.slope.weight_grad(x, grad));
    }
    void prefetch(size_t /*channel*/, uint32_t /*count*/) const {}
  };

  void root(uint32_t index, uint32_t begin, uint32_t end) {
    const core::Place& place = tile_.first();
    if (place.fate != core::Fate::rotate) {
      for (uint32_t head = begin; head < end; ++head) {
        copy_unchanged(job_.problem.operands[index], job_.problem.dtype, place.token, head, true);
      }
      return;
    }
    Root root;
    for (uint32_t head = begin; head < end; ++head) visit(index, head, root);
    root.slope = core::NormSlope<Real>::of(job_.stages.norms[index], root.squares.total(),
                                           root.alignment.total());
    root.summed = true;
    for (uint32_t head = begin; head < end; ++head) visit(index, head, root);
  }

  [[gnu::noinline]] void visit(uint32_t index, uint32_t head, Root& root) {
    const core::Operand& operand = job_.problem.operands[index];
    const auto& extra = backward_.operands[index];
    const auto row = [&](const core::Heads& heads) {
      return row_of<AnyRow<Real>>(heads, job_.problem.dtype, tile_.first().token, head);
    };
    const AnyRow<Real> source = row(operand.in);
    const Sink sink{root,
                    row(extra.input),
                    {job_.stages.norms[index], head},
                    row(operand.out),
                    {weight_grads_ + extra.first_column + int64_t{head} * operand.head_size}};
    tile_.for_spans(operand.window_start, [&](const Span<Real>& span) {
      turn(Form::of(job_.problem), span, source, sink);
    });
    for_other_channels<Real>(operand, [&](uint32_t channel, uint32_t count) {
      sink.write(channel, count, source.read(channel, count));
    });
  }

  const core::Job& job_;
  const core::NormBackward& backward_;
  Real* weight_grads_;
  Tile<Real> tile_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA

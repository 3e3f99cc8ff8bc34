// The backward pass of a norm and a rotation, over a range of tokens. Each norm group is visited to
// sum and then to write; the later visits find its data in the cache.
#pragma once

#include "core/norm_backward.hpp"
#include "cpu/vector/long_sum.hpp"
#include "cpu/vector/tile.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

template <class Real>
class Backward {
 public:
  Backward(const core::Job& job, const core::NormBackward& backward, Real* workspace_row)
      : problem_(job.problem),
        backward_(backward),
        workspace_row_(workspace_row),
        tile_(job, false) {}

  void run(uint32_t begin, uint32_t end) {
    for (; begin < end; ++begin) {
      tile_.take(begin, end);
      for (const uint32_t index : {core::kQ, core::kK}) {
        const core::Operand& operand = problem_.operands[index];
        const uint32_t step = operand.norm.over == core::NormOver::heads ? operand.heads : 1;
        for (uint32_t head = 0; head < operand.heads; head += step)
          run_group(index, {head, head + step});
      }
    }
  }

 private:
  using Values = Vector<Real>;
  using Row = AnyRow<Real>;

  struct Group {
    enum class Pass { mean, sums, write } pass;
    LongSum<Real> inputs;
    LongSum<Real> squares;
    LongSum<Real> dot;
    LongSum<Real> grads;
    Real mean;
    device::NormGrad<Real> backward;
  };

  // One head's part in a pass.
  struct NormPass {
    Group& group;
    const core::Operand& operand;
    Row weight;  // null data: 1
    DenseRow<Real> weight_grad;
    DenseRow<Real> bias_grad;  // null data: there is no bias

    // From the norm's input and the gradient of its result. The last pass gives that of its input.
    [[gnu::noinline]] Values operator()(size_t channel, uint32_t count, Values input,
                                        Values grad) const {
      const Values x = first_lanes(input - group.mean, count);
      const size_t column = operand.norm.over == core::NormOver::unrotated
                                ? operand.unrotated_index(static_cast<uint32_t>(channel))
                                : channel;
      const Values gain = operand.norm.template gain<Real>(
          weight.data != nullptr ? weight.read(column, count) : Values{} + 1);
      grad = first_lanes(grad, count);
      if (group.pass == Group::Pass::mean) group.inputs.add(x);
      if (group.pass == Group::Pass::sums) {
        group.squares.add(x * x);
        group.dot.add(grad * gain * x);
        group.grads.add(grad * gain);
      }
      if (group.pass != Group::Pass::write) return Values{};
      weight_grad.write(column, count,
                        weight_grad.read(column, count) + group.backward.of_weight(x, grad));
      if (bias_grad.data != nullptr)
        bias_grad.write(column, count, bias_grad.read(column, count) + grad);
      return group.backward.of_input(x, grad, gain);
    }
  };

  void run_group(uint32_t index, Range heads) {
    const core::Operand& operand = problem_.operands[index];
    if (tile_.first().action != core::TokenAction::rotate) {
      for (uint32_t head = heads.begin; head < heads.end; ++head)
        copy_unchanged(operand, tile_.first().token, head, true);
      return;
    }
    Group group{};
    const auto run_pass = [&](typename Group::Pass pass) {
      group.pass = pass;
      for (uint32_t head = heads.begin; head < heads.end; ++head) visit(index, head, group);
    };
    if (operand.norm.over != core::NormOver::nothing) {
      const device::NormGroup<Real> settings = operand.norm.group<Real>();
      const bool centers = problem_.uses(core::kLayerNorm);
      if (centers) run_pass(Group::Pass::mean);
      group.mean = settings.mean(group.inputs.total());
      run_pass(Group::Pass::sums);
      group.backward = device::NormGrad<Real>::of(
          settings, group.squares.total(), group.dot.total(), centers ? group.grads.total() : 0);
    }
    run_pass(Group::Pass::write);
  }

  [[gnu::noinline]] void visit(uint32_t index, uint32_t head, Group& group) {
    const core::Operand& operand = problem_.operands[index];
    const core::GradWorkspace& workspace = backward_.workspace;
    const auto row = [&](const core::View& view) {
      return row_of<Row>(view, tile_.first().token, head);
    };
    const Row input = row(backward_.inputs[index]);
    const Row result_grad = row(operand.in);
    const Row input_grad = row(operand.outputs[core::kResult].rows);
    Real* columns =
        workspace_row_ + workspace.first_column[index] + int64_t{head} * operand.head_size;
    const NormPass norm{group,
                        operand,
                        row_of<Row>(operand.norm.weight, head),
                        {columns},
                        {problem_.uses(core::kBias) ? columns + workspace.bias_columns : nullptr}};

    const auto write = [&](size_t channel, uint32_t count, Values grad) {
      if (group.pass == Group::Pass::write) input_grad.write(channel, count, grad);
    };
    const auto norm_and_write = [&](size_t channel, uint32_t count, Values grad) {
      write(channel, count, norm(channel, count, input.read(channel, count), grad));
    };
    const core::NormOver over = operand.norm.over;
    const PairFormat adjoint = PairFormat::of(problem_);
    tile_.for_spans(head, operand.window_start, [&](const Span<Real>& span) {
      if (over == core::NormOver::nothing || over == core::NormOver::unrotated)
        return rotate_span(adjoint, span, result_grad, Writer{write});
      if (!problem_.uses(core::kNormAfter))
        return rotate_span(adjoint, span, result_grad, Writer{norm_and_write});
      for_vectors<Real>(0, span.pairs, [&](size_t pair, uint32_t count) {
        through_later_norm(span, pair, count, input, result_grad, norm, Writer{write});
      });
    });
    for_other_channels<Real>(operand, [&](uint32_t channel, uint32_t count) {
      const Values grad = result_grad.read(channel, count);
      over == core::NormOver::nothing ? write(channel, count, grad)
                                      : norm_and_write(channel, count, grad);
    });
  }

  // Repeats the forward rotation, which is the transpose of the Job's. That gives the norm's input
  // in the one or two vectors in which the adjoint then asks for its gradient.
  template <class Out>
  void through_later_norm(const Span<Real>& span, size_t pair, uint32_t count, const Row& input,
                          const Row& result_grad, const NormPass& norm, const Out& out) const {
    const PairFormat adjoint = PairFormat::of(problem_);
    const PairFormat forward{adjoint.writes_interleaved, adjoint.reads_interleaved,
                             ROPEKIT_NO_DTYPE, true};
    size_t first_channel = SIZE_MAX;
    Values grads[2] = {};
    rotate_vector(forward, span, pair, count, input,
                  Writer{[&](size_t channel, uint32_t lanes, Values rotated) {
                    first_channel = core::min(first_channel, channel);
                    grads[channel == first_channel ? 0 : 1] =
                        norm(channel, lanes, rotated, result_grad.read(channel, lanes));
                  }});
    rotate_vector(adjoint, span, pair, count, Reader{[&](size_t channel, uint32_t) {
                    return grads[channel == first_channel ? 0 : 1];
                  }},
                  out);
  }

  const core::Problem& problem_;
  const core::NormBackward& backward_;
  Real* workspace_row_;
  Tile<Real> tile_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA

"""Activation functions, softmax and its losses."""

from collections.abc import Sequence

from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, only_where, ops
from scheduler.passes.gradients.walk import by_definition


@rule("Elu", "Relu", "Selu")
def by_output(step: Step, x: Expr) -> Gradients:
    return step.tape.apply(f"{step.node.op}Grad", step.dy, step.y)


@rule("LeakyRelu", "Relu6", "Softplus", "Softsign")
def by_input(step: Step, x: Expr) -> Gradients:
    return step.tape.apply(f"{step.node.op}Grad", step.dy, x, **step.attrs)


@rule("LeakyReluGrad", "Relu6Grad", "ReluGrad")
def piecewise_linear_grad(step: Step, dy: Expr, x: Expr) -> Gradients:
    return step.tape.apply(step.node.op, step.dy, x, **step.attrs)


@rule("EluGrad", "SeluGrad")
def exponential_grad(step: Step, dy: Expr, y: Expr) -> Gradients:
    return [*step.tape.apply(step.node.op, step.dy, y), only_where(y < 0, step.dy * dy)]


@rule("SoftplusGrad")
def softplus_grad(step: Step, dy: Expr, x: Expr) -> Gradients:
    return ops.SoftplusGrad(step.dy, x), ops.SigmoidGrad(ops.Sigmoid(x), step.dy * dy)


@rule("SoftsignGrad")
def softsign_grad(step: Step, dy: Expr, x: Expr) -> Gradients:
    return ops.SoftsignGrad(step.dy, x), step.dy * (-2 * step.y * ops.Sign(x) / (1 + ops.Abs(x)))


@rule("Softmax")
def softmax(step: Step, logits: Expr) -> Gradients:
    return (step.dy - ops.Sum(step.dy * step.y, -1, keep_dims=True)) * step.y


@rule("LogSoftmax")
def log_softmax(step: Step, logits: Expr) -> Gradients:
    return step.dy - ops.Sum(step.dy, -1, keep_dims=True) * ops.Exp(step.y)


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(step: Step, *inputs: Expr) -> Gradients:
    """Differentiate the definition. The second output is right only if labels add up to one."""

    def definition(logits: Expr, labels: Expr) -> Sequence[Expr]:
        shape = ops.BroadcastArgs(logits.shape, labels.shape)
        logs = ops.LogSoftmax(ops.BroadcastTo(logits, shape))
        return -ops.Sum(labels * logs, -1), ops.Exp(logs) - labels

    return by_definition(step, definition)


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(step: Step, logits: Expr, labels: Expr) -> Gradients:
    through_loss = ops.ExpandDims(step.dy, -1) * step.outputs[1]
    if (g := step.given[1]) is None:
        return through_loss
    softmax = ops.Softmax(logits)
    return through_loss + (g - ops.Sum(g * softmax, -1, keep_dims=True)) * softmax

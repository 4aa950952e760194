"""Makes a JAX function into the program that also computes its gradients."""

from collections.abc import Callable
from typing import Any

import jax

from benchmarks.cases import Batch, Case
from benchmarks.jax_runner import Program
from benchmarks.method import Sample
from benchmarks.training import checks
from benchmarks.training.cases import Arrays, Train


def program(
    case: Case,
    name: str,
    function: Callable[..., jax.Array],
    cotangent: Any,
    operands: Any,
    *constants: Any,
    named: Callable[[Any], Arrays] = dict,
    padded: Batch | None = None,
    masks: str | None = None,
) -> Program:
    """`function(operands, *constants)`, and the gradients of the operands.

    Args:
      case: What it computes.
      name: The contender.
      function: The forward pass.
      cotangent: That of its result.
      operands: A pytree.
      *constants: Arguments that have no gradient.
      named: Gives the gradients, on the host, the names and shapes that `checks` expects.
      padded: The batch, if the result has its padding. So have an op's gradients, then.
      masks: Names its dropout's masks, if they are those of another contender.
    """
    is_model = isinstance(case, Train)

    def both(cotangent: Any, operands: Any, *constants: Any) -> tuple[jax.Array, Any]:
        out, pullback = jax.vjp(lambda operands: function(operands, *constants), operands)
        return out, pullback(cotangent)[0]

    def sample(results: tuple[Any, Any]) -> Sample:
        outputs = {"out": results[0]} | named(results[1])
        if padded:
            outputs |= {x: outputs[x][padded.mask] for x in (["out"] if is_model else outputs)}
        return checks.sample(case, outputs, masks or name)

    args = cotangent, operands, *constants
    return Program(name, both, args, padded, sample=sample, reports_peak=is_model)
